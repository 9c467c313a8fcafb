"""Open an agent for one step."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic_ai import AbstractToolset, RunContext, RunUsage, ToolDefinition, UsageLimits
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, HandleDeferredToolCalls

from outlast.bridge.carry import Run
from outlast.bridge.importing import import_earlier, import_history, import_prompt
from outlast.bridge.messages import Json
from outlast.bridge.toolbox import Toolbox

if TYPE_CHECKING:
    from outlast.bridge.holding import Holder


@dataclass
class Gate(AbstractCapability[Any]):
    """Our capability in a step. It is outermost, so none of the user's can approve a call before it."""

    toolbox: Toolbox = field(default_factory=Toolbox)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[HandleDeferredToolCalls])

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        return self.toolbox.prepare(tool_defs)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return self.toolbox.wrap(toolset)


@dataclass
class Opening:
    """What `agent.run` would be called with. Every step opens on it, then skips ahead."""

    agent: AbstractAgent[Any, Any]
    prompt: str | list[Any] | None
    run_id: str
    conversation_id: str
    model: Any = None
    deps: Callable[[], AbstractAsyncContextManager[Any]] = field(default=nullcontext, compare=False)
    history: Sequence[Json] = ()  # a caller's
    earlier: Sequence[Json] = ()  # another run's
    instructions: list[str] = field(default_factory=list)
    metadata: Json | None = None
    usage_limits: UsageLimits = field(default_factory=UsageLimits)
    toolbox: Toolbox = field(default_factory=Toolbox)
    capabilities: list[AbstractCapability[Any]] = field(default_factory=list)
    holder: "Holder | None" = None  # in a chain

    @asynccontextmanager
    async def open(self, gate: Gate, usage: RunUsage, *, anew: bool = False) -> AsyncIterator[Run]:
        """With `anew`, its next node is the run's first."""
        gate.toolbox = self.toolbox
        async with (
            self.deps() as deps,
            self.holder.open(self, gate, usage, deps, anew) if self.holder else self.iterate(gate, usage, deps) as run,
        ):
            yield run

    def new_metadata(self) -> Json | None:
        """Pydantic AI would hand the agent's own dict to every run, whichever tenant's."""
        own = getattr(self.agent, "_metadata", None)
        return own | deepcopy(self.metadata or {}) if isinstance(own, dict) else deepcopy(self.metadata)

    def iterate(self, gate: Gate, usage: RunUsage, deps: Any) -> AbstractAsyncContextManager[Run]:
        history = import_history(self.history) if self.history else import_earlier(self.earlier)
        return self.agent.iter(
            import_prompt(self.prompt),
            message_history=history or None,
            run_id=self.run_id,
            conversation_id=self.conversation_id,
            model=self.model,
            deps=deps,
            instructions=self.instructions or None,
            metadata=self.new_metadata(),
            usage_limits=self.usage_limits,
            usage=usage,
            capabilities=[gate, *self.capabilities],
        )
