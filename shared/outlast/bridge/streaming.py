"""Pass on what a step writes and emits, as it comes."""

from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    AgentStreamEvent,
    CustomEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel
from pydantic_core import to_json

from outlast.bridge.members import members
from outlast.bridge.messages import Json
from outlast.bridge.requests import RequestGate
from outlast.typed import adapter


class Viewer(Protocol):
    def add(self, text: str, **part: object) -> None:
        """More of a part of the response. It is called for every event, with "" for one that adds nothing."""

    def emit(self, dump: Callable[[], Json]) -> None: ...


async def _shown(stream: AsyncIterable[AgentStreamEvent], viewer: Viewer | None) -> AsyncIterable[AgentStreamEvent]:
    async for event in stream:
        if viewer:
            _show(event, viewer)
        yield event


def _show(event: AgentStreamEvent, viewer: Viewer) -> None:
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(text)):
            viewer.add(text, type="delta", index=event.index)
        case PartStartEvent(part=ThinkingPart(content=thought)):
            viewer.add(thought, type="thinking", index=event.index)
        case PartDeltaEvent(delta=ThinkingPartDelta() as thinking):
            viewer.add(thinking.content_delta or "", type="thinking", index=event.index)
        case PartStartEvent(part=ToolCallPart() as call):
            viewer.add(
                _as_text(call.args), type="call", index=event.index, tool=call.tool_name, tool_call_id=call.tool_call_id
            )
        case PartDeltaEvent(delta=ToolCallPartDelta() as more):
            viewer.add(_as_text(more.args_delta), type="call", index=event.index)
        case CustomEvent():
            kind: Any = type(event)
            viewer.emit(lambda: adapter(kind).dump_python((event,), mode="json")[0])
        case _:
            viewer.add("")


def _as_text(arguments: str | Json | None) -> str:
    return arguments if isinstance(arguments, str) else to_json(arguments).decode() if arguments else ""


@dataclass(kw_only=True)
class StreamingGate(RequestGate):
    """Pydantic AI streams a request when a capability wraps the event stream."""

    viewer: Viewer | None

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        return _shown(stream, self.viewer)


@dataclass
class ShowEmitted(AbstractCapability[Any]):
    """For a tool step."""

    viewer: Viewer

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        return _shown(stream, self.viewer)


def can_stream(chosen: object) -> bool:
    """A model that is only named, or is chosen in each step, is taken to: every provider's does."""

    def streams(model: Model) -> bool:
        if isinstance(model, FunctionModel):
            return model.stream_function is not None
        return type(model).request_stream is not Model.request_stream

    return not isinstance(chosen, Model) or all(map(streams, members(chosen)))
