"""Make a long conversation cheaper to send."""

from typing import Annotated, Literal

from pydantic import Field

from outlast.loop.feature import Feature
from outlast.loop.limits import Count, Options, Positive, Seconds
from outlast.loop.profile import Switch
from outlast.loop.stored import AGENT_RUNS, HELPER


class ColdStartFilter(Options):
    idle_seconds: Seconds = 3600
    max_chars: Positive = 2000
    keep_chars: Count = 800  # at each end


class ModelCharacteristics(Options):
    context_window_tokens: Positive | None = None
    media: tuple[Literal["image", "audio", "video", "document"], ...] | None = None
    summary_reminder_threshold: float = Field(default=0.65, gt=0, le=1)
    compaction_threshold: float = Field(default=0.9, gt=0, le=1)


class ShorteningOptions(Options):
    model_characteristics: ModelCharacteristics = ModelCharacteristics()
    cold_start_filter: Annotated[ColdStartFilter | None, Switch] = ColdStartFilter()


FEATURE = Feature(
    __name__, passes_on=AGENT_RUNS | HELPER, after=["agents"], options=ShorteningOptions, step=[".step:Shorten"]
)
