"""Context reset: near the request cap the model saves notes, and goes on from those in a fresh window."""

from typing import Annotated

from pydantic import AfterValidator

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.limits import Count, Options, Positive
from outlast.loop.profile import Switch
from outlast.loop.stored import AGENT_RUNS, DELEGATE, FORK, RERUN, View

NOTES_CALL_ID = "saved_progress"  # of the call in which the model is shown its notes


class ContextReset(Options):
    max_resets: Count = 3
    reset_at_percent: Annotated[int, AfterValidator(lambda percent: min(100, max(1, percent)))] = 80
    max_notes_bytes: Positive = 8192


class ResetOptions(Options):
    context_reset: Annotated[ContextReset | None, Switch] = None


class ResetFacts(View):
    context_reset: Annotated[Json | None, FORK | DELEGATE | RERUN] = None  # for a delegate that has none of its own


class ResetKept(View):
    notes: Annotated[str | None, RERUN] = None


FEATURE = Feature(
    __name__,
    passes_on=AGENT_RUNS,
    after=["shortening", "skills"],  # it measures the request that the others have shaped
    options=ResetOptions,
    facts=ResetFacts,
    kept=ResetKept,
    event_fields=["reset"],
    step=[".step:ResetContext"],
)
