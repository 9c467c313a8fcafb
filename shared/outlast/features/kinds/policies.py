"""A kind's sampling policy and refine policy."""

import math
import re
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, ValidationError

from outlast.engine import audit
from outlast.engine.database import Database, Session, load_queries
from outlast.engine.sql import to_json
from outlast.engine.workflow import Json
from outlast.features.kinds.overlay import Ceilings
from outlast.loop.limits import Options, Stored
from outlast.loop.names import Labels, Slugs
from outlast.loop.policy import Effect

SQL = load_queries("outlast.features.kinds")
_UNITS = {"m": 60, "h": 3600, "d": 86_400}
Part = Literal["system", "guardrails", "tool_guidance", "skills", "model", "bounds", "read_only"]
Effects = Annotated[tuple[Effect, ...], Field(max_length=4, strict=False)]


class Unreadable(Exception):
    pass


class Stale(Exception):
    pass


class KindPolicy(Stored):
    NAME: ClassVar[str]

    @classmethod
    def of_kind(cls, database: Database | Session, kind: str) -> tuple[Self, int]:
        """With its revision."""
        row = database.one(SQL["read_policy"], kind=kind, name=cls.NAME) or {"body": {}, "revision": 0}
        try:
            return cls.read(row["body"]), row["revision"]
        except ValidationError:
            raise Unreadable(f"The stored {cls.NAME} policy of {kind!r} cannot be read. Reset it.") from None

    @classmethod
    def write(cls, database: Database, kind: str, by: str, expected: int | None, edit: Callable[[Json], Json]) -> None:
        def change(session: Session) -> None:
            [old] = session.all(SQL["lock_policy"], kind=kind, name=cls.NAME)
            if expected not in (None, old["revision"]):
                raise Stale(f"The policy is at revision {old['revision']}, not {expected}.")
            policy = cls.read(edited := edit(old["body"]))
            new = _with_unknown(policy.without_defaults(), edited, policy.stored())
            session.all(SQL["set_policy"], kind=kind, name=cls.NAME, body=to_json(new))
            changes = cls._changes(old["body"], new)
            audit.record(
                session, by, f"{cls.NAME}_policy_set", None, kind=kind, changes=changes, old=old["body"], new=new
            )

        database.transaction(change)

    @classmethod
    def _changes(cls, old: Json, new: Json) -> list[Json]:
        """Widenings first."""
        defaults = _flat(cls().model_dump(mode="json"))
        before, after = defaults | _flat(old), defaults | _flat(new)
        changes = [
            {
                "key": key,
                "from": before.get(key),
                "to": after.get(key),
                "widens": _widens(before.get(key), after.get(key)),
            }
            for key in after | before
            if before.get(key) != after.get(key)
        ]
        return sorted(changes, key=lambda change: not change["widens"])


def _with_unknown(new: Json, given: Json, known: Json) -> Json:
    """Put back a later release's fields, at any depth."""
    for key, value in given.items():
        if key not in known:
            new[key] = value
        elif isinstance(value, dict) and (group := _with_unknown(new.get(key, {}), value, known[key])):
            new[key] = group
    return new


def _flat(policy: Json) -> Json:
    groups = {name: value if isinstance(value, dict) else {"": value} for name, value in policy.items()}
    return {f"{name}.{key}".rstrip("."): value for name, group in groups.items() for key, value in group.items()}


def _widens(before: object, after: object) -> bool:
    if isinstance(after, list):
        return any(each not in before for each in after) if isinstance(before, list) else True
    old, new = (_amount(value) for value in (before, after))
    return old is None or new is None or new > old  # against the profile's own, it may be either


def _amount(value: object) -> float | None:
    if isinstance(value, str) and (found := re.fullmatch(r"([0-9]{1,6})([mhd])", value)):
        return int(found[1]) * _UNITS[found[2]]
    return math.inf if value == "unlimited" else value if isinstance(value, int) else None


class OnlyScorers(Options):
    only: Slugs


class SamplingPolicy(KindPolicy):
    NAME = "sampling"

    strategies: Annotated[tuple[Literal["best_of_n", "rejection"], ...], Field(max_length=2)] = ()
    max_draws: int = Field(default=1, ge=1, le=256)
    max_concurrent_draws: int = Field(default=1, ge=1, le=16)
    draw_effects: Effects = ("read_only",)
    scorers: Literal["deterministic"] | OnlyScorers = "deterministic"
    judge_models: Labels = ()
    max_answer_retries: int = Field(default=0, ge=0, le=16)

    def refusal_of(self, scorer: str, is_judge: bool, model: str | None) -> str | None:
        if (is_judge or model) if isinstance(self.scorers, str) else scorer not in self.scorers.only:
            return "scorer_not_allowed"
        return "judge_model_not_allowed" if (is_judge or model) and model not in self.judge_models else None


class AutoAdopt(Options):
    parts: Annotated[tuple[Part, ...], Field(max_length=7)] = ()
    max_per_day: Annotated[int, Field(ge=0, le=1000)] | Literal["unlimited"] = 1


def _in_range(timeout: str) -> str:
    if not 60 <= (_amount(timeout) or 0) <= 90 * _UNITS["d"]:
        raise ValueError("it must be from `1m` to `90d`, in `m`, `h` or `d`")
    return timeout


class RefinePolicy(KindPolicy):
    NAME = "refine"

    auto_adopt: AutoAdopt = AutoAdopt()
    approval_timeout: Annotated[str, AfterValidator(_in_range)] = "7d"
    probe_effects: Effects = ("read_only",)
    ceilings: Ceilings = Ceilings()
    proposal_attempts: int = Field(default=2, ge=1, le=8)

    @property
    def approval_seconds(self) -> float:
        return _amount(self.approval_timeout) or 0

    @property
    def adoptions_a_day(self) -> float:
        return _amount(self.auto_adopt.max_per_day) or 0
