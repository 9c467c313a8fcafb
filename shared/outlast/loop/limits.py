"""The bounds of one run: its profile's, narrowed by its task."""

import math
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from outlast.loop.stored import DELEGATE

YEAR_SECONDS = 365 * 24 * 3600


Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Field(gt=0, le=2**31 - 1)]
Amount = Annotated[int, Field(ge=0, le=10**15)]
_MayBeATimedelta = BeforeValidator(lambda time: time.total_seconds() if isinstance(time, timedelta) else time)
Seconds = Annotated[float, Field(gt=0, le=YEAR_SECONDS), _MayBeATimedelta]
SecondsOrZero = Annotated[float, Field(ge=0, le=YEAR_SECONDS), _MayBeATimedelta]
WaitSeconds = Annotated[Seconds, AfterValidator(lambda seconds: float(math.ceil(seconds)))]


class Widens(ValueError):
    pass


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)  # most functions use few of them


class Stored(Options):
    def stored(self) -> dict[str, Any]:
        """With its defaults, so that a release that changes one changes no run in flight."""
        return self.model_dump(mode="json")

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        """A later release may have stored more."""
        return cls.model_validate(stored, extra="ignore")

    def without_defaults(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class UsageBounds(Options):
    """Pydantic AI's `UsageLimits`, for code that must not import it."""

    request_limit: Count | None = 1000
    tool_calls_limit: Count | None = None
    input_tokens_limit: Count | None = None
    output_tokens_limit: Count | None = None
    total_tokens_limit: Count | None = None
    per_request_input_tokens_limit: Count | None = None
    cost_limit: Decimal | None = Field(default=None, ge=0)
    count_tokens_before_request: bool = False


class _StoredUsageBounds(UsageBounds, extra="allow"):
    pass


_AS_A_DICT = BeforeValidator(
    lambda given: dict(given) if isinstance(given, BaseModel) else getattr(given, "__dict__", given or {})
)


class Bounds(Options):
    """What a run may narrow. A delegate has those marked for it from its parent, and the rest from its own profile."""

    max_steps: Count = 8
    max_total_tokens: Positive | None = None
    max_output_tokens: Annotated[Positive | None, DELEGATE] = None
    budget_tokens: Amount | None = None
    budget_usd_micros: Amount | None = None
    approval_timeout: Annotated[WaitSeconds, DELEGATE] = 3600
    outage_timeout: Annotated[SecondsOrZero, DELEGATE] = 24 * 3600
    max_request_bytes: Annotated[Count, DELEGATE] = 2 * 1024 * 1024  # 0 is no cap
    read_only: bool = False
    loop_guard: Annotated[bool, DELEGATE] = True
    usage_limits: Annotated[UsageBounds, _AS_A_DICT] = UsageBounds()


class Narrowing(BaseModel):
    """The bounds that both a run's task and a heartbeat can ask for. `None` leaves one as it is."""

    max_steps: Count | None = None
    max_total_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    budget_tokens: Amount | None = None
    budget_usd_micros: Amount | None = None
    approval_timeout: WaitSeconds | None = None


class Limits(Bounds, Stored):
    model_config = ConfigDict(extra="allow")  # a later release may have stored more

    usage_limits: Annotated[_StoredUsageBounds, _AS_A_DICT] = _StoredUsageBounds()
    model_attempts: Positive = 4
    unattended: Annotated[bool, DELEGATE] = False  # a tick or a follow-up
    remembers: bool = False  # it may write memory although it is unattended or read-only

    def at_most(self, wanted: dict[str, Any]) -> Self:
        """Narrowed by those that narrow it."""
        usage = _StoredUsageBounds.model_validate(wanted.get("usage_limits", {}))
        usage_limits = dict(self.usage_limits) | _stricter(self.usage_limits, usage.model_dump(exclude_unset=True))
        return self.narrowed(_stricter(self, wanted) | {"usage_limits": usage_limits})

    def narrowed(self, wanted: dict[str, Any]) -> Self:
        new = self.model_validate(dict(self) | wanted)
        for own, theirs in ((self, new), (self.usage_limits, new.usage_limits)):
            for name, value in vars(own).items():
                if name != "usage_limits" and _freedom(name, getattr(theirs, name)) > _freedom(name, value):
                    raise Widens(f"`{name}` is {value} for this kind of agent; a run may narrow it, not widen it")
        return new


FROM_THE_PARENT = [name for name, field in Limits.model_fields.items() if DELEGATE in field.metadata]


def _stricter(than: Options, wanted: dict[str, Any]) -> dict[str, Any]:
    names = (wanted.keys() & vars(than).keys()) - {"usage_limits"}
    return {name: wanted[name] for name in names if _freedom(name, wanted[name]) < _freedom(name, getattr(than, name))}


def _freedom(name: str, value: float | None) -> float:
    if isinstance(value, bool):
        return not value
    return math.inf if value is None or (name, value) == ("max_request_bytes", 0) else value


def shares(total: int, count: int) -> list[int]:
    """Even, with the odd ones going to the first."""
    return [total // count + (index < total % count) for index in range(count)]
