"""Follow-ups: the model books a later segment of the same conversation."""

from typing import Any

from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.limits import Limits
from outlast.loop.profile import Profile
from outlast.loop.step import CURRENT_STEP, Proceed, Setup, Step

MAX_PROMPT_CHARS = 2000
# Fixed, because the model wrote the prompt, and so it must never speak as the user.
WAKE = "The follow-up that you booked is due. Carry out the prompt of your latest `schedule_followup` call."
BOOKED = "Booked. It will run after this segment ends."


async def schedule_followup(context: RunContext[Any], prompt: str, delay_minutes: float) -> str:
    """Come back to this conversation later, to carry out `prompt`. The delay counts from the end of your answer."""
    step = CURRENT_STEP.get()
    facts, options = step.state.facts, step.profile.followups
    assert options
    if facts.get("booking"):
        raise ToolFailed("Not booked: this segment has already booked a follow-up.")
    if len(prompt) > MAX_PROMPT_CHARS or not prompt.strip():
        raise ToolFailed(f"Not booked: the prompt must be 1 to {MAX_PROMPT_CHARS} characters.")
    if not 60 <= delay_minutes * 60 <= options.max_delay:
        raise ToolFailed(f"Not booked: the delay must be 1 to {options.max_delay / 60:g} minutes.")
    if facts.get("chain", 0) >= options.max_chain:
        raise ToolFailed(f"Not booked: there have already been {options.max_chain} follow-ups in a row.")
    arguments = {"prompt": prompt, "delay_minutes": delay_minutes}
    step.kept["booking"] = {"tool": TOOL.name, "id": context.tool_call_id, "arguments": arguments, "result": BOOKED}
    step.facts["booking"] = delay_minutes * 60
    return BOOKED


TOOL = Tool(schedule_followup, metadata={"effect": "internal"})


def offer_followups(step: Step, proceed: Proceed) -> list[Outcome]:
    facts, kept = step.state.facts, step.transcript.kept
    if step.profile.followups and facts.get("op", {}).get("cause") != "tick":
        step.opening.toolbox.built_in.append(TOOL)
    if facts.get("chain") and "op" not in facts:
        step.setups.append(_wake)
    step.own_calls += filter(None, (kept.get("woken_by"), kept.get("booking")))
    return proceed()


def _wake(step: Step, setup: Setup) -> None:
    setup.said[f"followup:{step.state.facts['chain']}"] = WAKE
    setup.limits = begin_followup(step, step.transcript.kept, setup.limits, step.profile)


def begin_followup(step: Step, booked_in: Json, limits: Limits, profile: Profile) -> Limits:
    step.kept |= {"woken_by": booked_in.get("booking"), "booking": None}
    may_act = profile.followups and profile.followups.allow_actions
    return limits.model_copy(update={"unattended": True, "read_only": limits.read_only or not may_act})
