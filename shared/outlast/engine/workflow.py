"""What a workflow is: a pure function from a state and an event to a state and commands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from pydantic import SerializerFunctionWrapHandler, TypeAdapter, model_serializer, model_validator

# The format of states, events and task inputs. Older ones are upgraded on read, and newer ones left alone.
FORMAT_VERSION = 2

Json: TypeAlias = dict[str, Any]
Queue: TypeAlias = Literal["workflow", "model", "tool"]
State = TypeVar("State")


class NewerFormat(Exception):
    """A later release has written this, so deciding on it is left to that release's code."""


@dataclass(frozen=True)
class Extensible:
    """A part of a state. The fields that a later release has added to it are kept."""

    unknown: Json | None = field(default=None, kw_only=True)

    @model_validator(mode="before")
    @classmethod
    def _take_unknown(cls, stored: Json) -> Json:
        names = stored.keys() - cls.__dataclass_fields__.keys()
        return stored | {"unknown": {name: stored[name] for name in names}} if names else stored

    @model_serializer(mode="wrap")
    def _put_unknown_back(self, dump: SerializerFunctionWrapHandler) -> Json:
        stored: Json = dump(self)
        return (stored.pop("unknown", None) or {}) | stored


@dataclass(frozen=True)
class Event:
    """One fact in a run's history. `data` holds ids, counts and flags, never user text."""

    sequence: int
    type: str
    data: Json


@dataclass(frozen=True)
class StartActivity:
    """Run an activity; its events come back. After `max_attempts` lost leases, `task_abandoned` does."""

    name: str  # never used twice in a run
    type: str
    queue: Queue
    max_attempts: int
    input: Json = field(default_factory=dict)
    delay: float = 0


@dataclass(frozen=True)
class Hasten:
    """An activity that was started with a delay is due now."""

    name: str
    queue: Queue


@dataclass(frozen=True)
class OpenWait:
    """Ask the question in event `request`. `wait_answered` or `wait_expired` comes back."""

    signal: str
    type: str
    request: int
    timeout: float


@dataclass(frozen=True)
class Record:
    """Put a decision of the workflow's own in history."""

    type: str
    data: Json


@dataclass(frozen=True)
class StartChild:
    """Start the run `<this run's id>:<name>`, under the same data key. `child_changed` comes back with each status.

    It is cancelled when this run ends. One that is `detached` neither reports nor is cancelled.
    """

    name: str
    workflow: str
    data: Json
    kind: str | None = None  # this run's
    purpose: str | None = None  # this run's
    detached: bool = False


@dataclass(frozen=True)
class Send:
    """Give another run an event, unless it has ended. One run's events reach another in order, and once."""

    to: str  # a run's id, or `:<name>` for a child
    type: str
    data: Json


@dataclass(frozen=True)
class SetTimer:
    """An event of this type comes back, in place of any that was set before. `None` only cancels."""

    type: str
    delay: float | None
    id: str | None = None  # tells timers of one type apart, and is in the event's data


@dataclass(frozen=True)
class Hook:
    """A feature's SQL, run as `outlast.<function>(<argument>)` in the same commit. The argument gains `run_id`."""

    function: str
    argument: Json
    lasting: bool = False  # it is about what has happened anyway, so it runs even if its step cannot be recorded


@dataclass(frozen=True)
class End:
    status: Literal["completed", "stopped", "failed", "cancelled"]
    stop: str | None = None
    result: int | None = None  # the event whose payload is the output or the failure


Command: TypeAlias = StartActivity | Hasten | OpenWait | Record | StartChild | Send | SetTimer | Hook | End


@dataclass(frozen=True)
class Workflow(Generic[State]):
    name: str
    state: TypeAdapter[State]
    decide: Callable[[State | None, Event], tuple[State, Sequence[Command]]]
    is_suspended: Callable[[State], bool] = lambda state: False
    reported: tuple[str, ...] = ()  # the fields of its state that a parent learns at its end
    is_announced: bool = False  # others may be told of its events
    # Of a run's parent, its state and an event: the detached children that commit with it, though no command asks.
    notices: Callable[[str | None, Json, Event], Iterable[StartChild]] = lambda parent, state, event: ()
    _last: list[tuple[Json, State]] = field(default_factory=list, init=False, compare=False)

    def load(self, stored: Json) -> State:
        """A chained step and the decision after it read the same state, which is validated once."""
        last = next(iter(self._last), None)
        if last is None or last[0] is not stored:
            self._last[:] = [last := (stored, self.state.validate_python(stored))]
        return last[1]

    def fold(self, stored: Json | None, events: Sequence[Event]) -> tuple[State, list[Command]]:
        """Decide on each event in turn, as far as the run's end."""
        state = None if stored is None else self.load(stored)
        commands: list[Command] = []
        for event in events:
            state, more = self.decide(state, event)
            commands += more
            if more and isinstance(more[-1], End):
                break
        assert state is not None, "a run has at least its first event"
        return state, commands

    def dump(self, state: State) -> Json:
        stored: Json = self.state.dump_python(state, mode="json", exclude_defaults=True)
        return stored
