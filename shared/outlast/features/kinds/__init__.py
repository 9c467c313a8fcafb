"""What operators set for a kind of agent with no deploy: its policies and its overlays."""

from typing import Annotated

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.stored import DRAW, NOBODY, View


class OverlayFacts(View):
    profile_version: Annotated[str | None, DRAW] = None


class OverlayTask(View):
    overlay: Annotated[Json | None, DRAW] = None  # every other heir has the active one, or a candidate


FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    facts=OverlayFacts,
    task=OverlayTask,
    step=[".step:ApplyTheOverlay"],
    api=[".overlay_routes:OverlayApi", ".policy_routes"],
)
