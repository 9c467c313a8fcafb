"""Ask the model to save notes, and clear the conversation."""

from collections.abc import Sequence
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
    ToolReturnPart,
    UserPromptPart,
)

from outlast.bridge.messages import load_parts
from outlast.bridge.requests import stop
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.agents import AgentFacts
from outlast.features.jobs import JobFacts
from outlast.features.memory import MemoryOptions, may_write_memory
from outlast.features.mesh import MeshTask
from outlast.features.reset import NOTES_CALL_ID, ContextReset, ResetFacts, ResetKept, ResetOptions
from outlast.features.shortening import ShorteningOptions
from outlast.loop.hooks import BuiltIn, Offered, Prepared, Recorded, StepHooks
from outlast.loop.reminders import reminder, reminders
from outlast.loop.round import DROPPED
from outlast.loop.step import CURRENT_STEP, Step

NOTICE = (
    "This conversation is nearly full, and is about to be cleared. Call `save_progress` now with all that you need"
    " to go on. Only the task and your notes will be kept."
)
REMINDER = "This conversation is getting long. Keep your notes up to date with `save_progress`, and then go on."
SAVED = "Saved."
_FRAMING_BYTES = 1024  # of the notice, and of the call and the result around the notes


async def save_progress(notes: str) -> str:
    """Replace your notes on this task. They are kept when the conversation is cleared."""
    step = CURRENT_STEP.get()
    options = _options(step)
    assert options
    if _notes_are_fixed(step):
        raise ToolFailed("Not saved: this run may read its notes, but not change them.")
    if (size := len(notes.encode(errors="replace"))) > (limit := options.max_notes_bytes):
        raise ToolFailed(f"Not saved: the notes are {size} bytes, and the limit is {limit}. The old ones stay.")
    step.pending.kept |= ResetKept(notes=notes)
    return SAVED


SAVE_PROGRESS = Tool(save_progress, metadata={"effect": "internal"})


def _options(step: Step) -> ContextReset | None:
    if (effects := JobFacts.of(step.facts).effects) is not None and "internal" not in effects:
        return None
    inherited = MeshTask.of(step.task).kinds_above and ResetFacts.of(step.facts).context_reset
    return step.options(ResetOptions).context_reset or (ContextReset.model_validate(inherited) if inherited else None)


def _notes_are_fixed(step: Step) -> bool:
    """A named agent's notes are a kind of memory."""
    return bool(AgentFacts.of(step.facts).op) and not may_write_memory(step.state.limits, step.options(MemoryOptions))


class ResetContext(StepHooks):
    resetter: "_Resetter | None" = None

    def prepare(self, step: Step) -> Prepared | None:
        holder = AgentFacts.of(step.facts).holder_of("transcript", step.claim.run.parent)
        found = holder and _options(step) and step.worker.transcripts.find(holder)
        return Prepared(kept=ResetKept(notes=ResetKept.of(found[1].kept).notes)) if found else None

    def offer(self, step: Step) -> Offered | None:
        notes = ResetKept.of(step.transcript.kept).notes
        saved = [reminder(SAVE_PROGRESS.name, NOTES_CALL_ID, {"notes": notes}, SAVED)] if notes else []
        if not (options := _options(step)):
            return Offered(reminders=saved) if saved else None
        offered = Offered(tools=[BuiltIn(SAVE_PROGRESS, needs_mandate=False)], reminders=saved)
        can_reset = step.state.limits.max_request_bytes and step.state.resets < options.max_resets
        if _notes_are_fixed(step) or not (step.is_turn and can_reset):
            return offered
        resetter = self.resetter = _Resetter(step, options)
        return replace(offered, capabilities=[resetter], only_tool=resetter.only_tool)

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        if outcomes[0].type == "prepared" and (own := step.options(ResetOptions).context_reset):
            return Recorded(facts=ResetFacts(context_reset=own.model_dump()))
        if not (self.resetter and outcomes[0].type in ("turn_completed", "turn_interrupted")):
            return None
        did = self.resetter.did
        can_reset_again = step.state.resets + did.get("reset", 0) < self.resetter.options.max_resets
        return Recorded(data=did | {"room": None} if can_reset_again else did)  # then an overflow is not the end


@dataclass
class _Resetter(AbstractCapability[Any]):
    step: Step
    options: ContextReset
    did: Json = field(default_factory=dict)

    def only_tool(self) -> str | None:
        return SAVE_PROGRESS.name if "saving" in self.did else None

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        step, cap, last = self.step, self.step.state.limits.max_request_bytes, messages[-1]
        size, threshold = step.warm.size(messages), cap * self.options.reset_at_percent / 100
        if not isinstance(last, ModelRequest):
            return messages
        if size < threshold and not step.transcript.saving:
            return self._reminded(messages, last)
        overflowed = size > cap and step.transcript.round and not step.transcript.saving
        window = self._window(ctx, messages, last, self._round(messages, cap) if overflowed else [])
        if step.warm.size(window) >= threshold and not step.transcript.saving:
            if size > cap:
                raise stop("transcript_full")
            return messages
        if step.transcript.saving or size + self.options.max_notes_bytes + _FRAMING_BYTES > cap:
            self.did = {"reset": 1}
            return window
        self.did = {"saving": 1}
        return [*messages[:-1], replace(last, parts=[*last.parts, UserPromptPart(NOTICE)])]

    def _reminded(self, messages: list[ModelMessage], last: ModelRequest) -> list[ModelMessage]:
        """Once, when the provider's last count has passed the threshold."""
        model = self.step.options(ShorteningOptions).model_characteristics
        used = next((m.usage.total_tokens for m in reversed(messages) if isinstance(m, ModelResponse)), 0)
        if not model.context_window_tokens or used < model.context_window_tokens * model.summary_reminder_threshold:
            return messages
        was_told = any(getattr(part, "content", None) == REMINDER for message in messages for part in message.parts)
        return messages if was_told else [*messages[:-1], replace(last, parts=[*last.parts, UserPromptPart(REMINDER)])]

    def _window(
        self, ctx: RunContext[Any], messages: list[ModelMessage], last: ModelRequest, round: list[ModelMessage]
    ) -> list[ModelMessage]:
        transcript = self.step.transcript
        opening: list[ModelRequestPart] = [part for part in messages[0].parts if isinstance(part, SystemPromptPart)]
        asked = (part for message in reversed(messages) for part in message.parts if isinstance(part, UserPromptPart))
        # A fork may have no input of its own.
        opening += (
            [UserPromptPart(ctx.prompt)]
            if ctx.prompt
            else [part for part in asked if part.content not in (NOTICE, REMINDER)][:1]
        )
        *window, final = [ModelRequest(opening, run_id=ctx.run_id), *round, *reminders(round)]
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
