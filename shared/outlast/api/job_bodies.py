"""Request bodies for sampling, evaluation, refinement and a kind's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from outlast.api.bodies import Body, Plain, Scorer
from outlast.api.content import Input
from outlast.kinds.overlay import Ceilings, Overlay
from outlast.kinds.policies import Effects, RefinePolicy
from outlast.loop.limits import Amount, Count, Positive
from outlast.loop.mandate import Label, Name

VERSION = r"^v[1-9][0-9]{0,7}$"
Version = Annotated[str, Field(pattern=VERSION)]
RunId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_:]{1,200}$")]


class StartSample(Body):
    kind: str
    input: Input
    strategy: Literal["best_of_n", "rejection"]
    draws: Count = Field(description="N, or the most attempts.")
    concurrency: Positive | None = None
    scorer: Scorer | None = Field(None, description="Without one, every draw is returned and none is selected.")
    threshold: float | None = Field(None, description="With `rejection` only.")
    max_total_tokens: Positive | None = Field(None, description="For all the draws and their judges.")
    tenant: Plain | None = Field(None, description="Ignored when the key has a tenant.")

    @model_validator(mode="after")
    def _fits_its_strategy(self) -> Self:
        if (self.threshold is not None) != (self.strategy == "rejection" and self.scorer is not None):
            raise ValueError("`threshold` must come with `rejection` and a `scorer`, and with nothing else")
        return self


class Candidate(Body):
    overlay: Overlay | None = None
    model: Label | None = Field(None, description="A route.")
    models: dict[Name, Label] | None = Field(None, max_length=64, description="Routes by kind. They win over `model`.")


class StartEvaluation(Body):
    run_id: RunId
    candidates: list[Candidate] = Field(min_length=1, max_length=64)
    scorer: Scorer | None = None
    max_turns: Positive | None = None
    ceilings: Ceilings = Field(Ceilings(), description="For the overlays. What is not given is the source's own.")
    seed: Count | None = Field(None, description="With one, the report is an anonymised pool.")


class StartProbe(Body):
    run_id: RunId
    overlay: Overlay
    effects: Effects | None = Field(None, description="Narrows the refine policy's `probe_effects`.")


class StartRefinement(Body):
    kind: str
    sources: list[RunId] = Field(min_length=1, max_length=16)
    k: int = Field(1, ge=1, le=8)
    mode: Literal["parallel", "sequential"] = "parallel"
    seed: Count = 0
    budget_tokens: Amount | None = None
    budget_usd_micros: Amount | None = None
    dry_run: bool = False

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        if len({*self.sources}) < len(self.sources):
            raise ValueError("a source is given twice")
        return self


class ChangeRefinePolicy(RefinePolicy):
    expected_revision: Count | None = None


class Activate(Body):
    version: Version
    expected_active: Version | None = Field(description="Null for the bare profile.")


class RollBack(Body):
    expected_moves: Count = Field(description="As the profile last showed it.")
