"""The bounds of one run: its profile's, narrowed by its task."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

YEAR_SECONDS = 365 * 24 * 3600

Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Field(gt=0, le=2**31 - 1)]
WaitSeconds = Annotated[float, Field(gt=0, le=YEAR_SECONDS), AfterValidator(lambda seconds: float(math.ceil(seconds)))]


class Widens(ValueError):
    pass


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True)

    max_steps: Count = 8
    max_total_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    approval_timeout: WaitSeconds = 3600
    max_request_bytes: Count = 2 * 1024 * 1024  # 0 is no cap
    read_only: bool = False
    loop_guard: bool = True

    def narrowed(self, wanted: dict[str, Any]) -> Self:
        for name, value in wanted.items():
            if _freedom(name, value) > _freedom(name, own := getattr(self, name)):
                raise Widens(f"`{name}` is {own} for this kind of agent; a run may narrow it, not widen it")
        return self.model_copy(update=wanted)


def _freedom(name: str, value: float | None) -> float:
    if isinstance(value, bool):
        return not value
    return math.inf if value is None or (name, value) == ("max_request_bytes", 0) else value
