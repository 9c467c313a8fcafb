"""Open an agent for one step."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext, RunUsage, ToolDefinition, UsageLimits
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, HandleDeferredToolCalls

from outlast.bridge.carry import Run
from outlast.bridge.importing import import_earlier, import_history, import_prompt
from outlast.bridge.messages import Json


@dataclass
class Gate(AbstractCapability[Any]):
    """Our capability in a step. It is outermost, so none of the user's can approve a call before it."""

    hidden_tools: frozenset[str] = frozenset()
    can_defer: bool = True

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[HandleDeferredToolCalls])

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        shown = (tool for tool in tool_defs if tool.name not in self.hidden_tools)
        return [tool for tool in shown if self.can_defer or tool.kind != "external"]


@dataclass(frozen=True)
class Opening:
    """What `agent.run` would be called with. Every step opens on it, then skips ahead."""

    agent: AbstractAgent[Any, Any]
    prompt: str | list[Any] | None
    run_id: str
    conversation_id: str
    deps: Any = None
    history: Sequence[Json] = ()  # a caller's
    earlier: Sequence[Json] = ()  # another run's
    instructions: str | None = None
    usage_limits: UsageLimits = field(default_factory=UsageLimits)
    hidden_tools: frozenset[str] = frozenset()
    can_defer: bool = True

    def open(self, gate: Gate, usage: RunUsage) -> AbstractAsyncContextManager[Run]:
        history = import_history(self.history) if self.history else import_earlier(self.earlier)
        gate.hidden_tools, gate.can_defer = self.hidden_tools, self.can_defer
        return self.agent.iter(
            import_prompt(self.prompt),
            message_history=history or None,
            run_id=self.run_id,
            conversation_id=self.conversation_id,
            deps=self.deps,
            instructions=self.instructions,
            usage_limits=self.usage_limits,
            usage=usage,
            capabilities=[gate],
        )
