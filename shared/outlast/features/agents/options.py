"""When a tick falls due, and what it may do."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from outlast.loop.limits import Limits, Narrowing, Options, Seconds, Widens
from outlast.loop.names import PLAIN, Label, Labels

SILENT = "HEARTBEAT_OK"
PROMPT = f"This is a routine check. If something needs attention, say what. If not, reply with only {SILENT}."
APPROVAL_SECONDS = 900
SHORTEST_CUSTOM_SECONDS = 60
_PERMISSIONS = ("allow_actions", "allow_memory_writes")


class Timing(Options):
    every: Seconds | None = Field(None, ge=1)
    cron: str | None = Field(None, max_length=256)
    timezone: str = Field("UTC", max_length=64)

    @model_validator(mode="after")
    def _falls_due(self) -> Self:
        if (self.every is None) == (self.cron is None):
            raise ValueError("give `every` or `cron`, and not both")
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"there is no time zone {self.timezone!r}") from None
        try:
            if self.cron is not None and (len(self.cron.split()) != 5 or not self.next_after(0)):
                raise CronSimError("It needs five fields, and a time that comes")
        except (CronSimError, ValueError) as error:
            raise ValueError(f"`cron` is not valid: {error}") from None
        return self

    def next_after(self, time: float) -> float | None:
        if self.cron is None:
            return time + (self.every or 0)
        # In the hour that the clocks repeat, a later time of day can be an earlier moment.
        moments = CronSim(self.cron, datetime.fromtimestamp(time, ZoneInfo(self.timezone)))
        return next((moment.timestamp() for moment in moments if moment.timestamp() > time), None)

    @property
    def timing(self) -> dict[str, Any]:
        return self.model_dump(include={*Timing.model_fields}, exclude_defaults=True)


class Heartbeat(Narrowing, Timing):
    prompt: str = Field(PROMPT, min_length=1, max_length=8000)
    route: Label | None = None
    flow_labels: Labels = ()
    allow_actions: bool = False
    allow_memory_writes: bool = False

    @property
    def bounds(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in Limits.model_fields and value is not None}

    def limits(self, profile: Limits) -> Limits:
        wanted = {"approval_timeout": APPROVAL_SECONDS, **self.bounds, "read_only": not self.allow_actions}
        return profile.at_most(wanted).model_copy(update={"unattended": True, "remembers": self.allow_memory_writes})

    def within(self, theirs: "Heartbeat | None", profile: Limits) -> Limits:
        """The limits of a custom heartbeat. A deploy may have narrowed the profile's since it was set."""
        granted = {name: getattr(self, name) and bool(theirs and getattr(theirs, name)) for name in _PERMISSIONS}
        return self.model_copy(update=granted).limits(theirs.limits(profile) if theirs else profile)

    def check_that_it_narrows(self, theirs: "Heartbeat | None", profile: Limits) -> None:
        for name in _PERMISSIONS:
            if getattr(self, name) and not (theirs and getattr(theirs, name)):
                raise Widens(f"`{name}` is off in this kind's heartbeat")
        if self.route not in (None, theirs and theirs.route):
            raise Widens("`route` is the kind's to choose")
        shortest = min(SHORTEST_CUSTOM_SECONDS, (theirs and theirs.every) or SHORTEST_CUSTOM_SECONDS)
        if self.every and self.every < shortest:
            raise Widens(f"`every` is at least {shortest:g} s for this kind of agent")
        (theirs.limits(profile) if theirs else profile).narrowed(self.bounds)


class ProfileHeartbeat(Heartbeat):
    precheck: SkipJsonSchema[Callable[..., Any] | None] = Field(None, exclude=True)


class Schedule(ProfileHeartbeat):
    kind: str
    tenant: str | None = Field(None, pattern=PLAIN)


def is_silent(answer: object) -> bool:
    if not isinstance(answer, str):
        return False
    before, found, after = answer.partition(SILENT)
    return not answer.strip() or bool(found and not any(map(str.isalnum, before + after)))
