"""`outlast dev` and `outlast demo`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from outlast.cli.output import say
from outlast.local.errors import LocalError, require_local_extra


def dev(
    app: Annotated[str, typer.Argument(metavar="MODULE:HARNESS", help="MODULE is found from this folder.")],
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8787,
    data: Annotated[Path, typer.Option(help="Restarted on the same folder, it carries on.")] = Path(".outlast"),
    database_url: Annotated[str | None, typer.Option(help="Your own Postgres, not the embedded one.")] = None,
    endpoint_url: Annotated[str | None, typer.Option(help="A LocalStack to use for SQS, S3 and KMS.")] = None,
    chain: Annotated[bool, typer.Option("--chain", help="Go from step to step with no queue hop.")] = False,
    webhook_url: Annotated[
        str | None,
        typer.Option(envvar="OUTLAST_WEBHOOK_URL", help="Post approvals here, signed with OUTLAST_WEBHOOK_SECRET."),
    ] = None,
) -> None:
    """Run a whole deployment on this machine."""
    sys.path.insert(0, str(Path.cwd()))
    environment = {"OUTLAST_CHAIN": str(chain), "OUTLAST_WEBHOOK_URL": webhook_url or ""}
    given_key = os.environ.get("OUTLAST_API_KEY", "").strip()
    with _locally():
        from outlast.local.stack import running_stack

        with running_stack(
            app,
            data,
            port=port,
            api_key=given_key,
            database_url=database_url,
            endpoint_url=endpoint_url,
            environment=environment,
        ) as stack:
            say(f"Outlast is running {app}, with its console at {stack.url}/console")
            say("Ctrl-C stops it. In another terminal:\n")
            say(f"  export OUTLAST_URL={stack.url}")
            if not given_key:
                say(f"  export OUTLAST_API_KEY={stack.api_key}")
            say()
            while True:
                signal.pause()


def demo(
    model: Annotated[str | None, typer.Option(help="A Pydantic AI model name. The default is scripted.")] = None,
) -> None:
    """See a run survive a killed worker and wait for a person. Needs no account, key or Docker."""
    with _locally():
        from outlast.demo.story import tell

        tell(model, say)


@contextmanager
def _locally() -> Iterator[None]:
    require_local_extra()
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    from outlast.loading import BadApp

    def stop(*_: object) -> None:
        for number in stoppers:
            signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        raise KeyboardInterrupt

    stoppers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in stoppers:
        signal.signal(number, stop)
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped.", err=True)
    except BadApp as error:
        raise LocalError(str(error)) from None
    except ValidationError as error:
        if error.title != "Settings":
            raise
        causes = (" ".join([*(f"OUTLAST_{name}:".upper() for name in e["loc"]), e["msg"]]) for e in error.errors())
        raise LocalError("; ".join(causes).replace("Value error, ", "")) from None
