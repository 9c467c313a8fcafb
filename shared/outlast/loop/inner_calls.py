"""Give a key of its own to each call that is made inside a tool, as by another agent."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from pydantic_ai.messages import ToolCallPart

from outlast.bridge.executions import around_every_tool
from outlast.loop.context import CURRENT_CALL, STEPS_IN_FLIGHT, current_call


@dataclass(frozen=True)
class _Outer:
    call: tuple[str | None, str] | None  # its run and its id
    made: Counter[str] = field(default_factory=Counter)


_OUTER: ContextVar[_Outer | None] = ContextVar("outlast_outer_call", default=None)


def count_calls_inside(run_id: str | None = None, call_id: str = "") -> None:
    """Inside the current call, or function step."""
    _OUTER.set(_Outer((run_id, call_id)))


@contextmanager
def _with_its_own_key(run_id: str | None, call: ToolCallPart) -> Iterator[None]:
    """It is known by its tool and arguments, since a model that is asked again gives other ids."""
    outer = _OUTER.get()
    if outer.call == (run_id, call.tool_call_id) if outer else STEPS_IN_FLIGHT:
        yield
        return
    info = current_call()
    if outer:
        what = json.dumps([call.tool_name, call.args_as_dict()], sort_keys=True, default=str)
        outer.made[what] += 1
        info = replace(info, key=hashlib.sha256(f"{info.key}:{what}:{outer.made[what]}".encode()).hexdigest()[:32])
    tokens = CURRENT_CALL.set(info), _OUTER.set(_Outer(None))
    try:
        yield
    finally:
        CURRENT_CALL.reset(tokens[0])
        _OUTER.reset(tokens[1])


around_every_tool(_with_its_own_key)
