"""Make a long conversation cheaper to send."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CompactionThreshold
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelRequestPart, ModelResponse, ToolReturnPart

from outlast.engine.worker import Outcome
from outlast.loop.profile import ColdStartFilter
from outlast.loop.skills import LOAD_SKILL
from outlast.loop.step import Proceed, Step


def shorten(step: Step, proceed: Proceed) -> list[Outcome]:
    cold, model, transcript = step.profile.cold_start_filter, step.profile.model_characteristics, step.transcript
    idle = (
        (transcript.due_at - transcript.replied_at).total_seconds()
        if transcript.due_at and transcript.replied_at
        else 0
    )
    if cold and idle >= cold.idle_seconds:
        step.opening.capabilities.append(_ColdStart(cold))
    if model.context_window_tokens and step.definition.agent.root_capability._has_compact_history:
        window, fraction = model.context_window_tokens, model.compaction_threshold
        step.opening.capabilities.append(CompactionThreshold(fraction=fraction, context_window=window))
    return proceed()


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
        if isinstance(part, ToolReturnPart) and part.tool_name != LOAD_SKILL.name and part.tool_kind is None:
            return replace(part, content=self._cut(part.content))
        return part

    def _cut(self, value: Any) -> Any:
        keep = self.options.keep_chars
        if isinstance(value, str) and len(value) > max(self.options.max_chars, 2 * keep):
            return f"{value[:keep]}\n…[{len(value) - 2 * keep} characters left out]…\n{value[len(value) - keep :]}"
        if isinstance(value, dict):
            return {key: self._cut(item) for key, item in value.items()}
        return [*map(self._cut, value)] if isinstance(value, list) else value
