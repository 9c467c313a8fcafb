"""Open an agent for one step."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext, RunUsage, ToolDefinition, UsageLimits
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, HandleDeferredToolCalls

from outlast.bridge.carry import Run
from outlast.bridge.messages import Json, import_history


class InvalidHistory(ValueError):
    pass


@dataclass
class Gate(AbstractCapability[Any]):
    """Our capability in a step. It is outermost, so none of the user's can approve a call before it."""

    hidden_tools: frozenset[str] = frozenset()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[HandleDeferredToolCalls])

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        return [tool for tool in tool_defs if tool.name not in self.hidden_tools]


@dataclass(frozen=True)
class Opening:
    """What `agent.run` would be called with. Every step opens on it, then skips ahead."""

    agent: AbstractAgent[Any, Any]
    prompt: str
    run_id: str
    conversation_id: str
    deps: Any = None
    history: Sequence[Json] = ()
    instructions: str | None = None
    usage_limits: UsageLimits = field(default_factory=UsageLimits)
    hidden_tools: frozenset[str] = frozenset()

    def open(self, gate: Gate, usage: RunUsage) -> AbstractAsyncContextManager[Run]:
        try:
            history = import_history(self.history) if self.history else None
        except ValueError as error:
            raise InvalidHistory(f"`history` is not a list of Pydantic AI messages: {error}") from error
        gate.hidden_tools = self.hidden_tools
        return self.agent.iter(
            self.prompt,
            message_history=history,
            run_id=self.run_id,
            conversation_id=self.conversation_id,
            deps=self.deps,
            instructions=self.instructions,
            usage_limits=self.usage_limits,
            usage=usage,
            capabilities=[gate],
        )
