"""What user code can learn about the run that it serves."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """Given to a `deps=` factory. The caller wrote `session` and `context`, so they are untrusted."""

    run_id: str
    tenant: str | None
    session: str | None
    context: dict[str, Any]
    agent: str | None = None  # `<kind>/<name>`, in a named agent's runs
    draw: int | None = None  # which of a batch of draws it belongs to


@dataclass(frozen=True, kw_only=True)
class CallInfo(RunInfo):
    key: str  # the same in every attempt at this call, and in no other call
    step: int
    mandate: dict[str, Any] | None = None  # to send along, if the call hands work to an agent elsewhere
    workspace: Path | None = None  # for a tool that declares `uses_workspace`


CURRENT_CALL: ContextVar[CallInfo] = ContextVar("outlast_current_call")
STEPS_IN_FLIGHT: set[object] = set()  # in this process, whose threads need not have inherited a step's context


def current_call() -> CallInfo:
    """The tool call or function step in progress. Pass its `key` to whatever must not happen twice.

    With no deployment, as under plain `agent.run`, it is made up.
    """
    if call := CURRENT_CALL.get(None):
        return call
    if STEPS_IN_FLIGHT:
        raise RuntimeError("current_call() works only inside a tool that Outlast is running, or a function's step.")
    return CallInfo(run_id="local", tenant=None, session=None, context={}, key=secrets.token_hex(16), step=0)


class RetryLater(Exception):
    """Raise it in a tool to be called again, with the same key, after this many seconds. No worker waits meanwhile."""

    def __init__(self, after: float | timedelta = 30) -> None:
        self.after = after.total_seconds() if isinstance(after, timedelta) else after
        if not 0 <= self.after <= 365 * 24 * 3600:
            raise ValueError("`after` must be from 0 seconds to a year.")
        super().__init__(f"the tool asked to be tried again in {self.after:g} s")
