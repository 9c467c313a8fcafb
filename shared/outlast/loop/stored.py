"""Typed views of what a run stores, each field with the runs that inherit it."""

from collections.abc import Mapping, Sequence
from enum import Flag, auto
from operator import methodcaller
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

from outlast.engine.workflow import Json


class Heir(Flag):
    """A run that is made from another."""

    FORK = auto()
    DELEGATE = auto()
    PEER = auto()  # a named agent's op that answers a delegation
    DRAW = auto()
    PROBE = auto()
    REPLAY = auto()
    HELPER = auto()  # it does Outlast's own work: a score, a consolidation pass, or a stage of a refinement


FORK, DELEGATE, PEER, DRAW, PROBE, REPLAY, HELPER = Heir
NOBODY = Heir(0)
RERUN = PROBE | REPLAY
REPEAT = DRAW | RERUN  # each runs the same task again
AGENT_RUNS = ~HELPER
# A retry is the same run going on, so it inherits every field but those that are marked with this too.
OWN = "it is about this run's own events, children or end"


@dataclass_transform(kw_only_default=True)
class View(dict[str, Any]):
    """Some keys of a JSON object, as attributes with defaults. Declare each as `name: Annotated[type, heirs] = ...`.

    `Facts.of(stored).name` reads one, and `Facts(name=...)` is the JSON that sets it.
    """

    heirs: ClassVar[dict[str, Heir]]
    own: ClassVar[set[str]]

    def __init_subclass__(cls) -> None:
        cls.heirs, cls.own = {}, set()
        for name, annotation in cls.__annotations__.items():
            if not isinstance(heirs := getattr(annotation, "__metadata__", [None])[-1], Heir):
                raise TypeError(
                    f"{cls.__name__}.{name} must say who inherits it: `Annotated[type, NOBODY]`, or others."
                )
            cls.heirs[name] = heirs
            cls.own |= {name} if OWN in annotation.__metadata__ else set()
            setattr(cls, name, property(methodcaller("get", name, getattr(cls, name))))

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored)


class LoopFacts(View):
    route: Annotated[str | None, OWN, NOBODY] = None  # of its model; each heir has a rule of its own for choosing one
    budgets_above: Annotated[Sequence[list[int | None]], NOBODY] = ()
    is_function: Annotated[bool, NOBODY] = False  # so it has no conversation
    kind_is_gone: Annotated[bool, OWN, NOBODY] = False
    paused: Annotated[bool, OWN, NOBODY] = False  # it found its agent's mesh paused
    is_corrupt: Annotated[bool, OWN, NOBODY] = False
    blocked: Annotated[bool, OWN, NOBODY] = False  # it failed at no cost, as a run with any other input would have
    may_be_blocked: Annotated[bool, OWN, NOBODY] = False  # or it may be this input that cannot be answered
    unstreamed: Annotated[bool, NOBODY] = False  # its server's streams do not say whether they are whole
    goes_alone: Annotated[bool, NOBODY] = False  # none of its turns goes in a batch
    tags: Annotated[Mapping[str, str], FORK] = {}
    retry_of: Annotated[str | None, OWN, NOBODY] = None
    # What the runs that it retries have used: tokens by their own count, and tokens and cost by the ledger's.
    tokens_before: Annotated[int, NOBODY] = 0
    spent_before: Annotated[Sequence[int], NOBODY] = (0, 0)


class LoopTask(View):
    """What a run was asked to do. It holds text, so it is sealed."""

    input: Annotated[Any, REPEAT] = None
    input_is_json: Annotated[bool, NOBODY] = False  # it is a function's argument
    make_input: Annotated[bool, DRAW] = False  # by the `input_factory`
    history: Annotated[Sequence[Json], REPEAT] = ()  # a caller's
    earlier: Annotated[Sequence[Json], REPEAT] = ()  # another run's
    passages: Annotated[Sequence[list[int]], NOBODY] = ()  # where those are stored, if not here
    earlier_at: Annotated[str | None, REPEAT] = None
    system: Annotated[str | None, FORK | REPEAT] = None
    metadata: Annotated[Json | None, FORK | REPEAT] = None
    guidance: Annotated[Mapping[str, str], FORK | REPEAT] = {}
    toolset_instructions: Annotated[bool | None, FORK | REPEAT] = None
    client_tools: Annotated[Sequence[Json] | None, FORK | REPEAT] = None
    route: Annotated[str | None, FORK | REPEAT] = None
    session: Annotated[str | None, FORK | DELEGATE | REPEAT | HELPER] = None
    context: Annotated[Mapping[str, Any], FORK | DELEGATE | REPEAT | HELPER] = {}
    agent: Annotated[str | None, DELEGATE | REPEAT | HELPER] = None
    draw: Annotated[int | None, DELEGATE | REPEAT] = None
    stream: Annotated[bool | None, DELEGATE | DRAW] = None
    salt: Annotated[str | None, NOBODY] = None


def facts_in(state: Json | None) -> Json:
    """Of a stored state, a child's report or an event's data."""
    facts: Json = (state or {}).get("facts", {})
    return facts
