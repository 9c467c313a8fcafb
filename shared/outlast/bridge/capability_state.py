"""What some of pydantic-ai-harness's capabilities keep in memory for a run. The attributes are private to it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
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


def _attributes(**types: Any) -> HowToCarry:
    def restore(own: Any, ctx: RunContext[Any], saved: Json) -> None:
        for name, kind in types.items():
            setattr(own, name, TypeAdapter(kind).validate_python(saved[name]))

    return HowToCarry(
        lambda own: True, lambda own, ctx: {name: jsonable(getattr(own, name)) for name in types}, restore
    )


def _save_loops(own: Any, ctx: RunContext[Any]) -> Json:
    """Only the steps that it may still look at, or each turn would store all before it."""
    start = max(0, min(own._counted_steps, len(own._steps) - 1))
    while sum(len(step.calls) for step in own._steps[start + 1 :]) >= own.window:
        start += 1
    counted = max(0, own._counted_steps - start)
    return {"steps": jsonable(own._steps[start:]), "counted": counted, "pending": own._results_pending}


def _restore_loops(own: Any, ctx: RunContext[Any], saved: Json) -> None:
    step = import_module("pydantic_ai_harness.detect_loops._capability")._Step
    own._steps = list(map(TypeAdapter(step).validate_python, saved["steps"]))
    own._counted_steps, own._results_pending = saved["counted"], saved["pending"]


def _workflow_toolset(own: Any, ctx: RunContext[Any]) -> Any:
    """The run's copy of it counts the calls."""
    found: list[Any] = []
    assert ctx.tool_manager
    ctx.tool_manager.toolset.apply(found.append)
    return next(each for each in found if getattr(each, "agents", None) is own._catalog)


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
    "DetectLoops": HowToCarry(lambda own: True, _save_loops, _restore_loops),
    "DynamicWorkflow": HowToCarry(
        lambda own: True,
        lambda own, ctx: {"calls": _workflow_toolset(own, ctx)._call_count},
        lambda own, ctx, saved: setattr(_workflow_toolset(own, ctx), "_call_count", saved["calls"]),
    ),
    "ModelRouter": _attributes(_cached_choice=str | None),
    "Planning": HowToCarry(
        lambda own: own.store is None and own.store_resolver is None,
        lambda own, ctx: {"items": jsonable(own.resolve_store(ctx)._items)},
        _restore_plan,
    ),
    "RefineOutput": _attributes(_rounds_started=int),
    "RequireVerification": _attributes(
        _edits=int, _results=dict[str, bool], _attempts=int, _reported=bool, _calls=int, _calls_at_redirect=int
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
    "ToolBudgets": _attributes(_calls=Counter[str], _ran=dict[str, str]),
}


def harness_class(capability: object) -> type | None:
    """The class of theirs that it is, or is derived from."""
    return next((kind for kind in type(capability).__mro__ if kind.__module__.startswith("pydantic_ai_harness.")), None)


def how_to_carry(capability: object) -> HowToCarry | None:
    kind = harness_class(capability)
    how = _CARRIED.get(kind.__name__) if kind else None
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
