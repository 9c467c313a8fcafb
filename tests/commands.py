"""The command line, against a deployment in this process."""

import json

from typer.testing import CliRunner

from outlast import Client
from outlast.cli import app


def commands(deployment, monkeypatch):
    """A function that runs one, and returns what it printed. With --json, that is parsed."""
    monkeypatch.setitem(Client.__init__.__kwdefaults__, "transport", deployment.transport)

    def cli(*arguments, input=None, exits=0, stream="stdout"):
        done = CliRunner().invoke(
            app, arguments, input, {"OUTLAST_API_KEY": deployment.api_key}, catch_exceptions=False
        )
        assert done.exit_code == exits, done.output
        assert "\x1b" not in done.output
        printed = getattr(done, stream)
        return json.loads(printed[printed.find("{") if input else 0 :]) if "--json" in arguments else printed

    return cli
