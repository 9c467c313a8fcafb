"""Jobs: runs that hold no conversation, and do their work in waves of child runs."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from outlast.loop.feature import Feature
from outlast.loop.stored import DELEGATE, FORK, NOBODY, RERUN, View

ADOPTION = "adoption"  # the one thing that a job waits for a person about


class JobFacts(View):
    job: Annotated[str | None, NOBODY] = None  # names its planner
    plan: Annotated[int | None, NOBODY] = None  # the event that holds its progress
    wave: Annotated[Mapping[str, str], NOBODY] = {}  # the statuses of the children that have not ended
    # A child's:
    planned_at: Annotated[int | None, NOBODY] = None  # the event of the job's that holds its task
    effects: Annotated[Sequence[str] | None, FORK | DELEGATE | RERUN] = None  # the only ones that its calls may have
    draw: Annotated[int | None, DELEGATE | RERUN] = None
    probe: Annotated[str | bool, DELEGATE] = False


FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    facts=JobFacts,
    step=[".step:RunForAJob"],
    flow=[".flow:with_jobs"],
    suspended=[".flow:is_suspended"],
    activities={"plan": ".planning:plan"},
    api=[".routes:JobsApi"],
)
