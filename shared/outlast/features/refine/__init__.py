"""Better agents: evaluation on recorded runs, probes, and refinement."""

from collections.abc import Mapping
from typing import Annotated, Literal

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.limits import Options
from outlast.loop.names import Label
from outlast.loop.stored import DELEGATE, NOBODY, View


class Refiners(Options):
    """The routes of a refine run's stages. A proposer or composer with none uses the agent's own model."""

    proposer: Label | None = None
    composer: Label | None = None
    selector: Label | None = None
    templates: dict[Literal["INV", "DOM", "compose", "select"], str] = {}

    def route_of(self, role: str) -> str | None:
        return {"compose": self.composer or self.proposer, "select": self.selector}.get(role, self.proposer)


class RefineFacts(View):
    replay: Annotated[bool, DELEGATE] = False
    stage: Annotated[str | None, NOBODY] = None  # its role


class RefineTask(View):
    kept: Annotated[Json | None, NOBODY] = None  # by its source, before the first turn
    # An evaluation's:
    replay: Annotated[str | None, NOBODY] = None  # its source
    models: Annotated[Mapping[str, str], DELEGATE] = {}  # routes, by kind
    max_turns: Annotated[int | None, NOBODY] = None
    # A stage's:
    setting: Annotated[str | None, NOBODY] = None
    files: Annotated[Mapping[str, str], NOBODY] = {}


FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    after=["mesh", "reset"],  # it stands in for a tool only where no other feature does, and reminds after a reset
    facts=RefineFacts,
    task=RefineTask,
    event_fields=["held_for", "version"],
    step=[".replay:RunAgain", ".stages:RunAsStage"],
    flow=[".flow:with_replayed_tokens"],
    planners={"evaluate": ".evaluating:plan_evaluation", "refine": ".refining:plan_refinement"},
    api=[".routes:RefineApi"],
)
