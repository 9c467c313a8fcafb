"""Cut old results after a long pause, and keep to what the profile says of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CompactionThreshold
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelRequestPart, ModelResponse, ToolReturnPart
from pydantic_ai.models import ModelRequestContext

from outlast.bridge.members import compacts_history
from outlast.bridge.repairs import with_only_media
from outlast.features.shortening import ColdStartFilter, ShorteningOptions
from outlast.features.skills import LOAD_SKILL
from outlast.loop.hooks import Offered, StepHooks
from outlast.loop.step import Step


class Shorten(StepHooks):
    def offer(self, step: Step) -> Offered | None:
        options, due_at, replied_at = (
            step.options(ShorteningOptions),
            step.transcript.due_at,
            step.transcript.replied_at,
        )
        cold, model, capabilities = options.cold_start_filter, options.model_characteristics, list[Any]()
        if cold and due_at and replied_at and (due_at - replied_at).total_seconds() >= cold.idle_seconds:
            capabilities.append(_ColdStart(cold))
        if (window := model.context_window_tokens) and compacts_history(step.definition.agent):
            capabilities.append(CompactionThreshold(fraction=model.compaction_threshold, context_window=window))
        if model.media is not None:
            capabilities.append(_OnlyMedia(model.media))
        return Offered(capabilities=capabilities) if capabilities else None


@dataclass
class _OnlyMedia(AbstractCapability[Any]):
    media: Sequence[str]

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        request_context.messages = with_only_media(request_context.messages, self.media)
        return request_context


@dataclass
class _ColdStart(AbstractCapability[Any]):
    """After a long pause the provider's prompt cache is gone, so cutting old results loses no discount."""

    options: ColdStartFilter

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        read = max((index for index, message in enumerate(messages) if isinstance(message, ModelResponse)), default=0)
        return [
            replace(message, parts=[*map(self._part, message.parts)])
            if index < read and isinstance(message, ModelRequest)
            else message
            for index, message in enumerate(messages)
        ]

    def _part(self, part: ModelRequestPart) -> ModelRequestPart:
        # Pydantic AI reads the results of its own typed tools back.
        if isinstance(part, ToolReturnPart) and part.tool_name != LOAD_SKILL and part.tool_kind is None:
            return replace(part, content=self._cut(part.content))
        return part

    def _cut(self, value: Any) -> Any:
        keep = self.options.keep_chars
        if isinstance(value, str) and len(value) > max(self.options.max_chars, 2 * keep):
            return f"{value[:keep]}\n…[{len(value) - 2 * keep} characters left out]…\n{value[len(value) - keep :]}"
        if isinstance(value, dict):
            return {key: self._cut(item) for key, item in value.items()}
        return [*map(self._cut, value)] if isinstance(value, list) else value
