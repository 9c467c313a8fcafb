"""The tool that books a follow-up, and the start of a plain run's."""

from typing import Any

from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.features.agents import AgentFacts
from outlast.features.followups import WAKE, FollowupFacts, FollowupKept, FollowupOptions, followup_limits, woken_by
from outlast.loop.hooks import BuiltIn, Offered, Prepared, StepHooks
from outlast.loop.reminders import reminder
from outlast.loop.step import CURRENT_STEP, Step

MAX_PROMPT_CHARS = 2000
BOOKED = "Booked. It will run after this segment ends."


async def schedule_followup(context: RunContext[Any], prompt: str, delay_minutes: float) -> str:
    """Come back to this conversation later, to carry out `prompt`. The delay counts from the end of your answer."""
    step = CURRENT_STEP.get()
    facts, options = FollowupFacts.of(step.facts), step.options(FollowupOptions).followups
    assert options
    if facts.booking:
        raise ToolFailed("Not booked: this segment has already booked a follow-up.")
    if len(prompt) > MAX_PROMPT_CHARS or not prompt.strip():
        raise ToolFailed(f"Not booked: the prompt must be 1 to {MAX_PROMPT_CHARS} characters.")
    if not 60 <= delay_minutes * 60 <= options.max_delay:
        raise ToolFailed(f"Not booked: the delay must be 1 to {options.max_delay / 60:g} minutes.")
    if facts.chain >= options.max_chain:
        raise ToolFailed(f"Not booked: there have already been {options.max_chain} follow-ups in a row.")
    arguments = {"prompt": prompt, "delay_minutes": delay_minutes}
    step.pending.kept |= FollowupKept(booking=reminder(TOOL.name, context.tool_call_id, arguments, BOOKED))
    step.pending.facts |= FollowupFacts(booking=delay_minutes * 60)
    return BOOKED


TOOL = Tool(schedule_followup, metadata={"effect": "internal"})


class OfferFollowups(StepHooks):
    def begin(self, step: Step) -> Prepared | None:
        if not (chain := FollowupFacts.of(step.facts).chain) or AgentFacts.of(step.facts).op:
            return None
        limits = followup_limits(step.state.limits, step.options(FollowupOptions))
        return Prepared(limits=limits, said={f"followup:{chain}": WAKE}, kept=woken_by(step.transcript.kept))

    def offer(self, step: Step) -> Offered | None:
        kept, tools = FollowupKept.of(step.transcript.kept), list[BuiltIn]()
        if step.options(FollowupOptions).followups and AgentFacts.of(step.facts).cause != "tick":
            tools.append(BuiltIn(TOOL, needs_mandate=False, outlives_run=True))
        calls = [call for call in (kept.woken_by, kept.booking) if call]
        return Offered(tools=tools, reminders=calls) if tools or calls else None
