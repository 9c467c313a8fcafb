"""How a feature joins a step. Each hook gets a frozen view of the step, and returns what it adds.

Within a phase no hook sees what another has added. Lists are joined in the features' order, and two features that
set one thing to different values are an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from inspect import isfunction
from typing import TYPE_CHECKING, Any, TypeVar

from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Hook, Json
from outlast.loop.limits import Limits
from outlast.loop.policy import Policy, Verdict
from outlast.loop.stored import Heir

if TYPE_CHECKING:  # the api uses `Prepared`, and must not load Pydantic AI
    from pydantic_ai import Tool, ToolDefinition
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability

    from outlast.bridge.boundary import Interceptor
    from outlast.loop.retrying import Resumption
    from outlast.loop.step import Step


@dataclass(frozen=True, kw_only=True)
class Adds:
    """It is recorded with the step's first event."""

    facts: Json = field(default_factory=dict)
    labels: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Resolved(Adds):
    heirs: Sequence[Heir] = ()  # what the run is, which turns off the features that do not pass on to such a run
    profile: Json = field(default_factory=dict)  # options in place of the agent's
    policies: Sequence[Policy] = ()  # beside the agent's
    agent: AbstractAgent[Any, Any] | None = None  # in place of the user's, under the same profile
    own_agent: Json | None = None  # or keywords for an agent of ours, which gets only the user's model and bounds
    deps: Callable[[Any], Any] | None = None  # in place of the user's factory
    end: Outcome | None = None  # the step goes no further


@dataclass(frozen=True, kw_only=True)
class Prepared(Adds):
    task: Json = field(default_factory=dict)  # over the run's own
    limits: Limits | None = None  # in place of the run's own
    narrowings: Sequence[Json] = ()  # of the limits
    said: Json = field(default_factory=dict)  # user messages to add to the conversation, by id
    kept: Json = field(default_factory=dict)  # text for later steps
    resumption: Resumption | None = None  # it goes on from there, under `limits`, with nothing more prepared


@dataclass(frozen=True)
class BuiltIn:
    """A tool of Outlast's. It hides the agent's tool of the same name."""

    tool: Tool[Any]
    offered: bool = True  # if not, it only takes the name
    needs_mandate: bool = True  # a mandate that lists tools must list it
    harmless: bool = False  # a draw or a probe may call it, whichever effects it is allowed
    outlives_run: bool = False  # a probe may not


@dataclass(frozen=True, kw_only=True)
class Offered:
    tools: Sequence[BuiltIn] = ()
    prompt: Sequence[str] = ()  # straight after the agent's own instructions
    sections: Sequence[str] = ()  # after the run's own
    capabilities: Sequence[AbstractCapability[Any]] = ()
    open_deps: Callable[[], AbstractAsyncContextManager[Any]] | None = None  # around the step's own
    reminders: Sequence[Json] = ()  # calls that the model must see although the conversation is cut
    allowed_tools: set[str] | None = None
    only_tool: Callable[[], str | None] | None = None  # names one in a turn that may call no other, and cannot answer
    answer: Json | None = None  # a `result` or an `error` for the call, in place of running its body
    whole_results: bool = False  # they are not cut at `tool_output_limit`
    call_info: Json = field(default_factory=dict)  # more of what `current_call()` gives
    child_task: Json = field(default_factory=dict)  # over the task of a run that the call starts


@dataclass(frozen=True)
class JudgedCall:
    """In the turn that makes it, and again before its tool's body."""

    position: int
    id: str
    name: str
    tool: ToolDefinition | None
    verdict: Verdict  # the policy's
    sent: object = None  # in a turn: its arguments, as the model sent them
    nested: bool = False  # it is made inside another tool
    by_provider: bool = (
        False  # it stands for any call of a tool that the provider runs, which is offered only if allowed
    )


@dataclass(frozen=True, kw_only=True)
class Recorded(Adds):
    data: Json = field(default_factory=dict)  # over the first event's
    calls: dict[int, Json] = field(default_factory=dict)  # over what a turn's event says of each call, by position
    sql: Sequence[Hook] = ()  # to run in the same commit
    events: Sequence[Outcome] = ()  # straight after the first
    last: Outcome | None = None  # in place of the last event


class Hooks:
    def __init_subclass__(cls) -> None:
        if Hooks not in cls.__bases__:
            methods = (name for name, value in vars(cls).items() if isfunction(value) and not name.startswith("_"))
            if unknown := [name for name in methods if not hasattr(cls.__base__, name)]:
                raise TypeError(f"{cls.__name__}.{unknown[0]} is not a hook, so it would never be called.")


class StepHooks(Hooks):
    """Made anew for each step. The phases come in this order."""

    def inherited_task(self, step: Step) -> Json | None:
        """In a child's first step: the task that its parent wrote for it."""

    def resolve(self, step: Step) -> Resolved | None:
        """Which agent runs, and under what profile."""

    def intercept(self, step: Step) -> Interceptor | None:
        """Sees each request to a model, also from an `input_factory` or a tool. The first is outermost."""

    def begin(self, step: Step) -> Prepared | None:
        """What a segment starts from, if no request said. With this or `prepare`, the step records only that."""

    def prepare(self, step: Step) -> Prepared | None:
        """What to fix for the whole segment. The step's task and limits are as `begin` left them."""

    def offer(self, step: Step) -> Offered | None:
        """What the agent is opened with."""

    def instead(self, step: Step) -> list[Outcome] | None:
        """The step's events, with no agent opened. Later features are not asked."""

    def judge(self, step: Step, call: JudgedCall) -> Verdict | None:
        """The strictest verdict wins. Of several denials, the model reads the first feature's."""

    def overrule(self, step: Step, call: JudgedCall, verdict: Verdict) -> Verdict | None:
        """Each feature learns the verdict, and one may answer in place of a person."""

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        """It comes in every step, however early that ended."""

    def record_without_step(self, claim: Claim) -> Sequence[Hook]:
        """The run's kind is gone, or its history cannot be read, so no other hook is called."""
        return ()


T = TypeVar("T", bound=Adds | Offered)


def joined(parts: Iterable[T | None]) -> T | None:
    if len(found := [part for part in parts if part]) < 2:
        return found[0] if found else None
    whole: Json = {}
    for name, value in (each for part in found for each in vars(part).items() if each[1] not in (None, False, (), {})):
        if name in whole:
            value = [*whole[name], *value] if isinstance(value, list | tuple) else agreed(name, whole[name], value)
        whole[name] = value
    return type(found[0])(**whole)


def agreed(name: str, ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict):
        return ours | theirs | {key: agreed(f"{name}.{key}", ours[key], theirs[key]) for key in ours.keys() & theirs}
    if ours != theirs:
        raise TypeError(f"Two features set `{name}` in one step.")
    return ours
