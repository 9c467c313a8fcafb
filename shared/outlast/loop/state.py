"""An agent run's state: counters, flags and digests, so it is as small at turn 2,000 as at turn 2."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, TypeAdapter

from outlast.engine.workflow import Extensible, Json
from outlast.loop.limits import Limits
from outlast.loop.stored import LoopFacts

LOOP = "loop"  # the workflow's name
OF_AN_AGENT = ("agent", "draw", "probe", "replay")  # the purposes of the runs in which the user's agent speaks
# The room kept in a request for each call's error result, should its real one not fit.
PLACEHOLDER_BYTES = 400
OUTAGE, RETRY = "outage", "retry"  # what a step waits for: something that is down, or the next try of a tool
START = "start"  # or the time at which its run is to begin
# What a wait is for. Its signal begins with this too.
APPROVAL, RESULT = "tool_approval", "tool_result"


@dataclass(frozen=True)
class Call(Extensible):
    status: Literal["ready", "waiting", "running", "finished"]
    digest: str  # of the tool and arguments, and once finished, of the result too
    lane: str | None = None  # neighbours in one lane run side by side
    at_most_once: bool = False
    interruptible: bool = False
    signal: str | None = None
    result_bytes: int = 0
    put_off: str | None = None  # the task that will try it again
    has_child: bool = False  # whose own calls would be made again with it
    facts: dict[str, Any] = field(default_factory=dict)  # the features' own


@dataclass(frozen=True)
class Waiting(Extensible):
    """For something other than a person. Its events say since when, why, and until when."""

    reason: str
    first: int
    last: int


@dataclass(frozen=True)
class State(Extensible):
    limits: Annotated[Limits, PlainSerializer(Limits.stored)]
    facts: dict[str, Any] = field(default_factory=dict)  # the features' own; an event's `facts` update them
    labels: tuple[str, ...] = ()  # of all that it has seen and done; an event's `labels` add to them
    prepared: bool = False  # the segment's setup is recorded
    interrupted: bool = False
    turns: int = 0
    model_tasks: int = 0  # names them
    failed_attempts: int = 0  # at the turn in flight
    postponements: int = 0  # of the step in flight
    waiting: Waiting | None = None
    forecast: dict[str, Any] | None = None  # what to reserve for the next turn
    unpriced: int = 0
    steers: int = 0  # that no request has carried yet
    rounds: int = 0
    free_rounds: int = 0  # that Outlast asked for, so they do not count toward `max_steps`
    resets: int = 0
    tool_calls: int = 0
    usage: dict[str, int] = field(default_factory=dict)
    calls: tuple[Call, ...] = ()  # the round in flight
    accepted: int = 0  # how many of them have passed the request cap and the loop guard
    room: int | None = None  # the bytes left in the next request
    recent: tuple[str, ...] = ()  # the digests that the loop guard compares

    @property
    def tokens(self) -> int:
        own = self.usage.get("input_tokens", 0) + self.usage.get("output_tokens", 0)
        return own + LoopFacts.of(self.facts).tokens_before

    @property
    def out_of_tokens(self) -> bool:
        return self.limits.max_total_tokens is not None and self.tokens > self.limits.max_total_tokens

    @property
    def budgets(self) -> list[list[int | None]]:
        """Its own tokens and cost, and then those of each run above it."""
        facts, caps = LoopFacts.of(self.facts), (self.limits.budget_tokens, self.limits.budget_usd_micros)
        left = [None if cap is None else cap - spent for cap, spent in zip(caps, facts.spent_before, strict=True)]
        return [left, *facts.budgets_above]

    def noting(self, facts: Mapping[str, Any]) -> "State":
        return replace(self, facts={**self.facts, **facts})

    def adding(self, usage: Mapping[str, int], unpriced: int, labels: Iterable[str]) -> "State":
        total = self.usage | {name: self.usage.get(name, 0) + count for name, count in usage.items()}
        return replace(
            self, usage=total, unpriced=self.unpriced + unpriced, labels=tuple(sorted({*self.labels, *labels}))
        )


STATE, CALLS = TypeAdapter(State), TypeAdapter(tuple[Call, ...])


def start_of(limits: Limits, facts: Json, labels: Iterable[str] = (), *, tenant_declared: bool = False) -> Json:
    """The data of a run's first event."""
    return {"limits": limits.stored(), "facts": facts, "labels": sorted({*labels}), "tenant_declared": tenant_declared}


def labels_in(state: Json | None) -> list[str]:
    labels: list[str] = (state or {}).get("labels", [])
    return labels


def under_budgets_above(limits: Limits, facts: Json) -> Limits:
    """For a run that is made from a child, and so is no longer below what bound that child."""
    for tokens, cost in LoopFacts.of(facts).budgets_above:
        caps = {"budget_tokens": tokens, "budget_usd_micros": cost}
        limits = limits.at_most({name: max(0, cap) for name, cap in caps.items() if cap is not None})
    return limits
