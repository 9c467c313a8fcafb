"""What some of pydantic-ai-harness's capabilities keep in memory for a run. The attributes are private to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, WrapperCapability

from outlast.bridge.messages import Json
from outlast.typed import jsonable


@dataclass(frozen=True)
class HowToCarry:
    applies: Callable[[Any], bool]
    save: Callable[[Any, RunContext[Any]], Json]
    restore: Callable[[Any, RunContext[Any], Json], None]


def _restore_plan(planning: Any, ctx: RunContext[Any], saved: Json) -> None:
    from pydantic_ai_harness.planning import PlanItem

    planning.resolve_store(ctx)._items = TypeAdapter(list[PlanItem]).validate_python(saved["items"])


def _restore_reminders(own: Any, ctx: RunContext[Any], saved: Json) -> None:
    """It counts by `id()`, so the counts are stored by position."""
    own._request_count, own._fire_counts = (
        saved["requests"],
        dict(zip(map(id, own.reminders), saved["fired"], strict=False)),
    )


_CARRIED = {
    "Planning": HowToCarry(
        lambda own: own.store is None and own.store_resolver is None,
        lambda own, ctx: {"items": jsonable(own.resolve_store(ctx)._items)},
        _restore_plan,
    ),
    "SubAgents": HowToCarry(
        lambda own: any(agent.max_calls is not None for agent in own.agents),
        lambda own, ctx: dict(own._call_counts.get(ctx.run_id, {})),
        lambda own, ctx, saved: own._call_counts.update({ctx.run_id: dict(saved)}),
    ),
    "SystemReminders": HowToCarry(
        lambda own: True,
        lambda own, ctx: {
            "requests": own._request_count,
            "fired": [own._fire_counts.get(id(each), 0) for each in own.reminders],
        },
        _restore_reminders,
    ),
}


def how_to_carry(capability: object) -> HowToCarry | None:
    theirs = (kind for kind in type(capability).__mro__ if kind.__module__.startswith("pydantic_ai_harness."))
    how = next((_CARRIED.get(kind.__name__) for kind in theirs), None)
    return how if how and how.applies(capability) else None


def carried_in(root: AbstractCapability[Any] | None) -> dict[str, tuple[Any, HowToCarry]]:
    found: dict[str, tuple[Any, HowToCarry]] = {}

    def visit(capability: AbstractCapability[Any]) -> None:
        if isinstance(capability, WrapperCapability):
            capability.wrapped.apply(visit)
        if (how := how_to_carry(capability)) and not any(capability is other for other, _ in found.values()):
            name = type(capability).__name__
            found[f"{name}:{sum(key.startswith(f'{name}:') for key in found)}"] = capability, how

    if root:
        root.apply(visit)
    return found
