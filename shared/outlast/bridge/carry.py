"""What `agent.run` keeps in memory from one node to the next, taken out of a run and put back."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import AgentRun, RunUsage, _agent_graph
from pydantic_ai._compaction_requests import CompactionRequests
from pydantic_ai._enqueue import PendingMessage, PendingMessageQueue
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelRequestPart, ToolReturnPart
from pydantic_ai.output import StructuredOutputMode

from outlast.bridge.messages import Json
from outlast.bridge.versions import restore_newer_state, save_newer_state

Run = AgentRun[Any, Any]


@dataclass
class _Stored:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    @classmethod
    def load(cls, stored: Json) -> Self:
        return cast(Self, _ADAPTERS[cls].validate_python(stored))

    def dump(self) -> Json:
        stored: Json = _ADAPTERS[type(self)].dump_python(self, mode="json", by_alias=True)
        # Not exclude_defaults: deeper down it would drop the tags that tell message parts apart.
        return {name: value for name, value in stored.items() if value}


@dataclass
class Effects(_Stored):
    """What a step changed besides the messages. Those of a round's calls add up."""

    usage: RunUsage = field(default_factory=RunUsage)
    failed_tools: set[str] = field(default_factory=set)
    succeeded_tools: set[str] = field(default_factory=set)
    availability_refused: set[str] = field(default_factory=set)
    pending_messages: list[PendingMessage] = field(default_factory=list)
    capability_loads: list[ModelRequestPart] = field(default_factory=list)
    compaction: CompactionRequests | None = None

    @classmethod
    def of(cls, run: Run, since: RunUsage) -> Self:
        state, tools = run.ctx.state, run.ctx.deps.tool_manager
        return cls(
            state.usage - since,
            tools.failed_tools,
            tools.succeeded_tools,
            tools.availability_refused,
            list(state.pending_messages),
            list(_queue(run).pop_capability_loads()),
            state.compaction_requests if state.compaction_requests.requested else None,
        )

    def apply(self, run: Run) -> None:
        state, tools = run.ctx.state, run.ctx.deps.tool_manager
        state.usage.incr(self.usage)
        tools.failed_tools |= self.failed_tools
        tools.succeeded_tools |= self.succeeded_tools
        tools.availability_refused |= self.availability_refused
        state.pending_messages.extend(self.pending_messages)
        _queue(run)._capability_loads.extend(cast(Any, self.capability_loads))
        if self.compaction and self.compaction.requested:
            state.compaction_requests.request(self.compaction.requested)


@dataclass
class Carry(_Stored):
    """Where a run stands after a model step."""

    run_step: int = 0
    usage_before_request: RunUsage = field(default_factory=RunUsage)
    output_retries_used: int = 0
    tool_retries: dict[str, int] = field(default_factory=dict)
    established_tools: set[str] = field(default_factory=set)
    discovered_tools: set[str] = field(default_factory=set)
    loaded_capabilities: set[str] = field(default_factory=set)
    output_modes: dict[str, StructuredOutputMode] = field(default_factory=dict)
    effects: Json = field(default_factory=dict)  # since just before the request
    next_request: ModelRequest | None = None  # set when no round comes before the next request
    output_parts: list[ModelRequestPart] = field(default_factory=list)  # output calls already refused
    newer: Json = field(default_factory=dict)  # what only some minors of Pydantic AI keep

    @classmethod
    def of(cls, run: Run, usage_before_request: RunUsage) -> Self:
        state, deps = run.ctx.state, run.ctx.deps
        return cls(
            state.run_step,
            usage_before_request,
            state.output_retries_used,
            deps.tool_manager.ctx.retries if deps.tool_manager.ctx else {},
            deps.established_tool_names or set(),
            deps.discovered_tool_names,
            deps.loaded_capability_ids,
            state.default_output_modes,
            Effects.of(run, since=usage_before_request).dump(),
            newer=save_newer_state(run),
        )

    def during_the_round(self) -> Self:
        """As a tool sees it: Pydantic AI counts a refused output call only once the round's tools have run."""
        refused = sum(isinstance(part, ToolReturnPart) and part.outcome == "retried" for part in self.output_parts)
        return replace(self, output_retries_used=self.output_retries_used - refused)

    async def restore(self, run: Run, messages: list[ModelMessage], *, with_tools: bool) -> None:
        """Move a newly opened run to just after the last response. No node runs, so no hook fires."""
        state, deps = run.ctx.state, run.ctx.deps
        state.run_step, state.output_retries_used = self.run_step, self.output_retries_used
        state.default_output_modes = self.output_modes
        deps.established_tool_names = self.established_tools
        deps.discovered_tool_names.clear()
        deps.discovered_tool_names |= self.discovered_tools
        deps.loaded_capability_ids.clear()
        deps.loaded_capability_ids |= self.loaded_capabilities
        restore_newer_state(run, self.newer)

        # Tools are prepared on what the request saw, or `prepare` functions would offer other ones.
        state.message_history[:] = messages[:-1]
        state.usage.incr(self.usage_before_request)
        context = replace(
            _agent_graph.build_run_context(run.ctx),
            retries=self.tool_retries,
            retry=self.output_retries_used,
            max_retries=deps.tool_manager.default_max_retries,
        )
        if with_tools:
            deps.tool_manager = await deps.tool_manager.for_run_step(context)
        else:
            deps.tool_manager.ctx = context
        state.message_history += messages[-1:]
        Effects.load(self.effects).apply(run)


def _queue(run: Run) -> PendingMessageQueue:
    return cast(PendingMessageQueue, run.ctx.state.pending_messages)


_ADAPTERS: dict[type, TypeAdapter[Any]] = {Effects: TypeAdapter(Effects), Carry: TypeAdapter(Carry)}
