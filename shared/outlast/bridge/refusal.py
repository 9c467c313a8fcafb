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

from outlast.bridge.capability_state import how_to_carry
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
# pydantic-ai-harness also keeps state in toolsets, stores and files, where `for_run` does not show it.
# So its capabilities are let in by name.
_TESTED_IN_HARNESS = {
    "AskUser",
    "ClampOversizedMessages",
    "ClearToolResults",
    "DeduplicateFileReads",
    "FallbackCompaction",
    "InputGuardrail",
    "OutputGuardrail",
    "RepairToolArguments",
    "ReportContextUsage",
    "SlidingWindowCompaction",
    "SubAgents",
    "SummarizingCompaction",
    "TieredCompaction",
    "ToolGuardrail",
    "WarnNearLimits",
}
_SHARED_STORE = "it with a `store` that all workers share"
_EQUIVALENTS = {
    "BackgroundTools": "`read_only` tools, which run side by side, or a client tool",
    "BatchModelRequests": "the provider's live API",
    "CodeMode": "plain tools, or tell the model that variables do not outlive a call",
    "DetectLoops": "the loop guard, which is on by default",
    "DynamicWorkflow": "`SubAgents`",
    "FileSystem": "it on a file system that all workers share",
    "Memory": f"{_SHARED_STORE}, such as `PostgresMemoryStore`",
    "Planning": f"it with no `store`, or {_SHARED_STORE}, such as `PostgresPlanStore`",
    "ReinjectSystemPrompt": "it without `replace_existing`: a caller's history already loses its system prompts",
    "RetryOnModelErrors": "Outlast's own retries, which are always on and hold no worker",
    "Shell": "a tool that runs commands in a sandbox outside the worker",
    "SpendLimits": f"`usage_limits`, or {_SHARED_STORE}",
    "StepPersistence": "the run's own events and messages",
    "SubAgents": "it without `inherit_tools` and `include_self`",
    "ToolBudgets": "`usage_limits=UsageLimits(tool_calls_limit=...)` or a policy",
    "ToolOutputLimits": f"`tool_output_limit`, or {_SHARED_STORE}",
}


def _has_state_for_a_run(capability: AbstractCapability[Any], *also_tested: Any) -> bool:
    if isinstance(capability, ReinjectSystemPrompt) and capability.replace_existing:
        return True  # it remembers which system prompts are its own, and without that it drops the others
    tested = [kind.for_run for kind in [*also_tested, *_TESTED]]
    return type(capability).for_run not in tested or declares_state(capability)


def _objection(capability: Any) -> str | None:
    if isinstance(capability, BatchModelRequests):
        return "it gathers batches in memory, and would hold a worker for as long as one takes"
    in_harness = [kind for kind in type(capability).__mro__ if kind.__module__.startswith("pydantic_ai_harness.")]
    tested = [kind for kind in in_harness[:1] if kind.__name__ in _TESTED_IN_HARNESS or how_to_carry(capability)]
    if _has_state_for_a_run(capability, *tested):
        return "it sets up state for a run in memory, and every step would start that afresh"
    if in_harness and not tested:
        return "it may keep state in a worker's memory or on its disk, and the next step may run on another"
    if tested and tested[0].__name__ == "SubAgents" and (capability.inherit_tools or capability.include_self):
        return "a sub-agent would call this agent's tools unseen by its policy"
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
