"""Stream a model step's request, and pass on its text as it comes."""

from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import AgentStreamEvent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel

from outlast.bridge.members import members
from outlast.bridge.requests import RequestGate


@dataclass(kw_only=True)
class StreamingGate(RequestGate):
    """Pydantic AI streams a request when a capability wraps the event stream."""

    on_text: Callable[[str], None]  # called for every event, with "" for one that holds no text

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in stream:
            match event:
                case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(text)):
                    self.on_text(text)
                case _:
                    self.on_text("")
            yield event


def can_stream(chosen: object) -> bool:
    """A model that is only named, or is chosen in each step, is taken to: every provider's does."""

    def streams(model: Model) -> bool:
        if isinstance(model, FunctionModel):
            return model.stream_function is not None
        return type(model).request_stream is not Model.request_stream

    return not isinstance(chosen, Model) or all(map(streams, members(chosen)))
