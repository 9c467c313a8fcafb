"""The command line, against a deployment in this process."""

import json

from typer.testing import CliRunner

from outlast.cli import app
from outlast.client.connection import Connection


def commands(deployment, monkeypatch):
    """A function that runs one, and returns what it printed, errors too if it fails. With --json, that is parsed."""
    monkeypatch.setitem(Connection.__init__.__kwdefaults__, "transport", deployment.transport)

    def cli(*arguments, input=None, exits=0):
        done = CliRunner().invoke(
            app, arguments, input, {"OUTLAST_API_KEY": deployment.api_key}, catch_exceptions=False
        )
        assert done.exit_code == exits, done.output
        assert "\x1b" not in done.output
        if "--json" in arguments:
            return json.loads(done.stdout[done.stdout.find("{") if input else 0 :])
        return done.output if exits else done.stdout

    return cli
