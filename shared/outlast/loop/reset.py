"""Context reset: near the request cap the model saves notes, and goes on from those in a fresh window."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from outlast.bridge.messages import load_parts
from outlast.bridge.requests import stop
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.profile import ContextReset
from outlast.loop.round import DROPPED
from outlast.loop.step import CURRENT_STEP, Proceed, Step
from outlast.loop.transcript import NOTES_CALL_ID

NOTICE = (
    "This conversation is nearly full, and is about to be cleared. Call `save_progress` now with all that you need"
    " to go on. Only the task and your notes will be kept."
)
SAVED = "Saved."
_FRAMING_BYTES = 1024  # of the notice, and of the call and the result around the notes


async def save_progress(notes: str) -> str:
    """Replace your notes on this task. They are kept when the conversation is cleared."""
    step = CURRENT_STEP.get()
    assert step.profile.context_reset
    if step.notes_are_fixed:
        raise ToolFailed("Not saved: this run may read its notes, but not change them.")
    if (size := len(notes.encode(errors="replace"))) > (limit := step.profile.context_reset.max_notes_bytes):
        raise ToolFailed(f"Not saved: the notes are {size} bytes, and the limit is {limit}. The old ones stay.")
    step.kept["notes"] = notes
    return SAVED


SAVE_PROGRESS = Tool(save_progress, metadata={"effect": "internal"})


def reset_context(step: Step, proceed: Proceed) -> list[Outcome]:
    if not (options := step.profile.context_reset):
        return proceed()
    step.opening.toolbox.built_in.append(SAVE_PROGRESS)
    can_reset = step.state.limits.max_request_bytes and step.state.resets < options.max_resets
    if step.notes_are_fixed or not (step.is_turn and can_reset):
        return proceed()
    step.opening.capabilities.append(resetter := _Resetter(step, options))
    outcomes = proceed()
    if (first := outcomes[0]).type in ("turn_completed", "turn_interrupted"):
        first.data.update(resetter.did)
        if step.state.resets + resetter.did.get("reset", 0) < options.max_resets:
            first.data.pop("room", None)  # a round that overflows leads to a reset, not to the end
    return outcomes


@dataclass
class _Resetter(AbstractCapability[Any]):
    step: Step
    options: ContextReset
    did: Json = field(default_factory=dict)

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        step, cap, last = self.step, self.step.state.limits.max_request_bytes, messages[-1]
        size, threshold = step.warm.size(messages), cap * self.options.reset_at_percent / 100
        if (size < threshold and not step.transcript.saving) or not isinstance(last, ModelRequest):
            return messages
        overflowed = size > cap and step.transcript.round and not step.transcript.saving
        window = self._window(ctx, messages, last, self._round(messages, cap) if overflowed else [])
        if step.warm.size(window) >= threshold and not step.transcript.saving:
            if size > cap:
                raise stop("transcript_full")
            return messages
        if step.transcript.saving or size + self.options.max_notes_bytes + _FRAMING_BYTES > cap:
            self.did = {"reset": 1}
            return window
        self.did, step.only_tool = {"saving": 1}, SAVE_PROGRESS.name
        return [*messages[:-1], replace(last, parts=[*last.parts, UserPromptPart(NOTICE)])]

    def _window(
        self, ctx: RunContext[Any], messages: list[ModelMessage], last: ModelRequest, round: list[ModelMessage]
    ) -> list[ModelMessage]:
        transcript = self.step.transcript
        opening: list[ModelRequestPart] = [part for part in messages[0].parts if isinstance(part, SystemPromptPart)]
        asked = (part for message in reversed(messages) for part in message.parts if isinstance(part, UserPromptPart))
        # A fork may have no input of its own.
        opening += (
            [UserPromptPart(ctx.prompt)] if ctx.prompt else [part for part in asked if part.content != NOTICE][:1]
        )
        *window, final = [ModelRequest(opening, run_id=ctx.run_id), *round, *own_calls(self.step, round)]
        steers = load_parts([*transcript.carried_steers, *transcript.steers])
        return [*window, replace(last, parts=[*final.parts, *steers])]

    def _round(self, messages: list[ModelMessage], cap: int) -> list[ModelMessage]:
        """The last response, and those of its results that came before the request overflowed."""
        results = [part for part in messages[-1].parts if isinstance(part, ToolReturnPart)]
        room = cap - self.step.warm.size(messages[:-1])
        for index, part in enumerate(results):
            room -= self.step.warm.size([ModelRequest([part])])
            if room < 0 and part.outcome == "success":
                results[index] = ToolReturnPart(part.tool_name, DROPPED, part.tool_call_id, outcome="failed")
        return [messages[-2], ModelRequest(results)]


def own_calls(step: Step, shown: list[ModelMessage]) -> list[ModelMessage]:
    """The notes, and the calls that features hold on to, less any that are in `shown`.

    Never as a user's message: the model wrote them, perhaps from text that it should not trust.
    """
    calls = list(step.own_calls)
    if notes := step.transcript.kept.get("notes"):
        calls.append({"tool": SAVE_PROGRESS.name, "id": NOTES_CALL_ID, "arguments": {"notes": notes}, "result": SAVED})
    made = {(c.tool_name, c.tool_call_id) for m in shown if isinstance(m, ModelResponse) for c in m.tool_calls}
    return [
        message
        for call in calls
        if (call["tool"], call["id"]) not in made
        for message in (
            ModelResponse([ToolCallPart(call["tool"], call["arguments"], call["id"])]),
            ModelRequest([ToolReturnPart(call["tool"], call["result"], call["id"])]),
        )
    ]
