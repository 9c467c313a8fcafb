"""Better answers: scores, draws, best-of-N, rejection sampling and the answer check."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.names import Label, Slug
from outlast.loop.stored import DRAW, NOBODY, OWN, View


class Scorer(BaseModel, extra="forbid", strict=True):
    id: Slug
    model: Label | None = Field(None, description="The one route that a judge may call.")
    target: Any = Field(None, description="For `exact_match` the text, and for `json_schema` the schema.")

    @model_validator(mode="before")
    @classmethod
    def _may_be_an_id(cls, given: object) -> object:
        return {"id": given} if isinstance(given, str) else given


class SamplingFacts(View):
    answer_retries: Annotated[int | None, DRAW] = None  # None if its answers are not checked
    checks: Annotated[int, NOBODY] = 0
    checking: Annotated[Json | None, OWN, NOBODY] = None  # the score in flight, and the answer that it is of
    rejected: Annotated[Sequence[str], OWN, NOBODY] = ()  # the scores that rejected an answer
    # A score's:
    score: Annotated[Json | None, NOBODY] = None  # what it is of
    accepted: Annotated[bool, NOBODY] = False


class SamplingTask(View):
    scorer: Annotated[Json | None, DRAW] = None


FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    after=["mesh"],  # a score is no delegate, and a batch of draws is made of a run that has been checked
    facts=SamplingFacts,
    task=SamplingTask,
    step=[".scoring:RunAsScore", ".check:HoldBackTheAnswer"],
    flow=[".flow:with_answer_check"],
    activities={"rejection": ".check:pass_on_the_rejection"},
    planners={"sample": ".draws:plan_sample"},
    api=[".routes:SamplingApi"],
)
