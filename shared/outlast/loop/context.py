"""What user code can learn about the run that it serves."""

from contextvars import ContextVar
from dataclasses import dataclass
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


def current_call() -> CallInfo:
    """The tool call in progress. Pass its `key` to whatever must not happen twice."""
    try:
        return CURRENT_CALL.get()
    except LookupError:
        raise RuntimeError("current_call() works only inside a tool that Outlast is running.") from None
