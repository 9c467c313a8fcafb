"""Request bodies for evaluations, probes and refinements."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from outlast.api.bodies import Body
from outlast.features.kinds.overlay import Ceilings, Overlay
from outlast.features.kinds.policies import Effects
from outlast.features.sampling import Scorer
from outlast.loop.limits import Amount, Count, Positive
from outlast.loop.names import Label, Slug

RunId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_:]{1,200}$")]


class Candidate(Body):
    overlay: Overlay | None = None
    model: Label | None = Field(None, description="A route.")
    models: dict[Slug, Label] | None = Field(None, max_length=64, description="Routes by kind. They win over `model`.")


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
