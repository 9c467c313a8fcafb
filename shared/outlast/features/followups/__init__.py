"""Follow-ups: the model books a later segment of the same conversation."""

from typing import Annotated, Literal

from pydantic import Field

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.limits import Count, Limits, Options, Seconds
from outlast.loop.profile import Switch
from outlast.loop.stored import FORK, NOBODY, OWN, RERUN, View

# Fixed, because the model wrote the prompt, and so it must never speak as the user.
WAKE = "The follow-up that you booked is due. Carry out the prompt of your latest `schedule_followup` call."


class Followups(Options):
    max_delay: Seconds = Field(7 * 24 * 3600, ge=60)
    max_chain: Count = 10
    allow_actions: bool = False


class FollowupOptions(Options):
    followups: Annotated[Followups | None, Switch] = None


class FollowupFacts(View):
    booking: Annotated[float | None, NOBODY] = None  # its delay, in seconds
    chain: Annotated[int, NOBODY] = 0  # follow-ups in a row
    chain_tokens: Annotated[int, NOBODY] = 0
    # A plain run's: it is `asleep` until its follow-up, or a steer has it `awake`, and the follow-up may be `due`.
    timer: Annotated[Literal["asleep", "awake", "due"] | None, OWN, NOBODY] = None
    woken: Annotated[int, NOBODY] = 0  # by steers


class FollowupKept(View):
    """Each is a call that the model made."""

    booking: Annotated[Json | None, RERUN] = None
    woken_by: Annotated[Json | None, RERUN] = None


def woken_by(kept_when_booked: Json) -> FollowupKept:
    return FollowupKept(woken_by=FollowupKept.of(kept_when_booked).booking, booking=None)


def followup_limits(limits: Limits, options: FollowupOptions) -> Limits:
    may_act = options.followups and options.followups.allow_actions
    return limits.model_copy(update={"unattended": True, "read_only": limits.read_only or not may_act})


FEATURE = Feature(
    __name__,
    passes_on=FORK | RERUN,
    after=["delivery"],  # a segment is delivered although a follow-up keeps its run from ending
    options=FollowupOptions,
    facts=FollowupFacts,
    kept=FollowupKept,
    event_fields=["delay"],
    step=[".step:OfferFollowups"],
    flow=[".flow:with_followups"],
    api=[".routes:FollowupsApi"],
)
