"""Refuse capabilities that would go wrong, silently, when each step is a new `agent.iter`."""

from collections.abc import Collection
from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    CombinedCapability,
    Instrumentation,
    ModelFallback,
    ReinjectSystemPrompt,
    WrapperCapability,
)
from pydantic_ai.durable_exec import DurabilityEngineSpec

from outlast.bridge.capability_state import harness_class
from outlast.bridge.harness_capabilities import objection_in_harness
from outlast.bridge.versions import declares_state

_ENGINE = DurabilityEngineSpec(
    engine_name="Outlast", durable_unit_noun="step", durable_container_noun="run", replays_orchestrator_code=False
)
# Overriding `for_run` is how a capability gets state for one run. These ones keep none across steps.
_TESTED = (
    AbstractCapability,
    CombinedCapability,
    Instrumentation,
    ModelFallback,
    ReinjectSystemPrompt,
    WrapperCapability,
)
_EQUIVALENTS = {
    "BatchModelRequests": "the provider's live API",
    "ReinjectSystemPrompt": "it without `replace_existing`: a caller's history already loses its system prompts",
    "RetryOnModelErrors": "Outlast's own retries, which are always on and hold no worker",
}


def _has_state_for_a_run(capability: AbstractCapability[Any]) -> bool:
    if isinstance(capability, ReinjectSystemPrompt) and capability.replace_existing:
        return True  # it remembers which system prompts are its own, and without that it drops the others
    tested: list[Any] = [harness_class(capability) or AbstractCapability, *_TESTED]
    return type(capability).for_run not in [kind.for_run for kind in tested] or declares_state(capability)


def _objection(capability: AbstractCapability[Any]) -> str | None:
    if isinstance(capability, BatchModelRequests):
        return "it gathers batches in memory, and would hold a worker for as long as one takes"
    if objection := objection_in_harness(capability):
        return objection
    if _has_state_for_a_run(capability):
        return "it sets up state for a run in memory, and every step would start that afresh"
    return None


def refuse_unsteppable(agent: AbstractAgent[Any, Any], accepted: Collection[type]) -> None:
    def check(capability: AbstractCapability[Any]) -> None:
        reason = capability.durable_unsupported_reason(_ENGINE)
        if isinstance(capability, WrapperCapability):
            capability.wrapped.apply(check)  # `apply` does not visit a lone capability inside a wrapper
            reason = None if reason == capability.wrapped.durable_unsupported_reason(_ENGINE) else reason
        reason = reason or _objection(capability)
        if reason and not isinstance(capability, tuple(accepted)):
            name = type(capability).__name__
            instead = f" Use {_EQUIVALENTS[name]}." if name in _EQUIVALENTS else ""
            raise ValueError(
                f"Agent {agent.name!r} has the capability {name}, which cannot run in steps: {reason}.{instead}"
                f" If it keeps its state outside the process, pass `accept_capabilities=[{name}]`."
            )

    agent.root_capability.apply(check)


def output_tool_names(agent: AbstractAgent[Any, Any]) -> set[str]:
    toolset = getattr(agent, "_output_toolset", None)
    return set(toolset.processors) if toolset else set()
