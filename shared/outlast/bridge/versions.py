"""All that differs between the minors of Pydantic AI that we test. Each part names the minor that it is for."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic_ai import AgentRun, UnexpectedModelBehavior, __version__, capabilities, exceptions
from pydantic_ai.models import Model

from outlast.bridge.messages import Json

_MINOR = int(__version__.split(".")[1])

# Since 2.84 a failed call shows that its tool was once there, and the model is told that it has been removed.
OUTCOME_OF_AN_UNKNOWN_TOOL: Literal["skipped", "failed"] = "skipped" if _MINOR >= 84 else "failed"


def tool_out_of_retries(error: BaseException) -> str | None:
    """The name of the tool, if that is what the error says. 2.81 has no class for it."""
    if kind := getattr(exceptions, "ToolRetriesExceeded", None):
        return str(error.tool_name) if isinstance(error, kind) else None
    said = type(error) is UnexpectedModelBehavior and re.match(r"Tool .(.*). exceeded max retries count", error.message)
    return said[1] if said else None


def declares_state(capability: object) -> bool:
    """Since 2.84 a capability can keep state on the run, with no `for_run`."""
    state = getattr(capabilities, "CapabilityState", ())
    return any(isinstance(value, state) for kind in type(capability).__mro__ for value in vars(kind).values())


def save_newer_state(run: AgentRun[Any, Any]) -> Json:
    """Since 2.84 a run remembers each tool that it has offered, and each model that refused a forced tool choice."""
    offered = getattr(run.ctx.deps, "offered_tool_names", ())
    unforced = getattr(run.ctx.state, "unforced_tool_choice_models", ())
    saved = {"offered": sorted(offered), "unforced": sorted([kind.__name__, id] for kind, id in unforced)}
    return {name: value for name, value in saved.items() if value}


def restore_newer_state(run: AgentRun[Any, Any], saved: Json) -> None:
    """A deploy may have changed the minor, in either direction, since it was saved."""
    offered: set[str] = getattr(run.ctx.deps, "offered_tool_names", set())
    unforced: set[tuple[type, str]] = getattr(run.ctx.state, "unforced_tool_choice_models", set())
    offered.update(saved.get("offered", ()))
    unforced.update(
        (kind, id) for name, id in saved.get("unforced", ()) for kind in _classes(Model) if kind.__name__ == name
    )


def _classes(base: type[object]) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _classes(kind)
