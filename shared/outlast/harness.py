"""The user's agents, and how each may run."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from pydantic_ai import Agent, AgentSpec, FunctionToolset, UsageLimits
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model

from outlast.bridge.refusal import output_tool_names, refuse_unsteppable
from outlast.features.agents.options import Schedule
from outlast.features.episodes import Consolidation
from outlast.features.mesh.options import DurablePeer
from outlast.features.refine import Refiners
from outlast.features.sampling.scorers import ExactMatch, JsonSchema, Judge, Scorer
from outlast.features.spend import Price
from outlast.features.workspace import WorkspaceOptions
from outlast.loop.context import RunInfo
from outlast.loop.definition import Definition, Profile
from outlast.loop.function import Function
from outlast.loop.manifest import Manifest
from outlast.loop.names import KIND_PATTERN
from outlast.loop.policy import Policy, Rules
from outlast.loop.profile import limits_of
from outlast.loop.tools import labels_of, retries_of
from outlast.preset import Preset, build_agent

MAX_SCORE_SECONDS = 13 * 60
Body = TypeVar("Body", bound=Callable[..., Awaitable[Any]])
Switched: TypeAlias = bool | Mapping[str, Any] | None


class WorkflowArguments(TypedDict, total=False):
    """The part of `Profile` that means something for a function."""

    max_steps: int
    max_total_tokens: int | None
    max_output_tokens: int | None
    budget_tokens: int | None
    budget_usd_micros: int | None
    approval_timeout: float | timedelta
    outage_timeout: float | timedelta
    max_request_bytes: int
    read_only: bool
    loop_guard: bool
    usage_limits: UsageLimits | Mapping[str, Any] | None
    mandate: Switched
    flow_rules: str | Sequence[str | Mapping[str, Any]]
    mesh: str | None
    tenant: str | None


class ProfileArguments(WorkflowArguments, total=False):
    """`Profile`, as a caller may write it. It is only for type checkers and editors."""

    allow_system: bool
    allow_history: bool
    tool_recovery: Literal["never", "declared", "always"]
    allow_run_override: bool
    deferred_tools_supported: bool
    toolset_instructions: bool
    session_header: bool
    prompt_cache_key: bool
    guidance: Mapping[str, str]
    skills: Sequence[Mapping[str, str]]
    model_characteristics: Mapping[str, Any]
    cold_start_filter: Switched
    model_recovery: Switched
    context_reset: Switched
    response_cache: Switched
    window: int
    heartbeat: Mapping[str, Any] | None
    followups: Switched
    deliver: bool | Literal["log", "webhook"] | Callable[..., Any] | None
    memory: Switched
    unattended_memory_writes: bool
    episodes: Switched
    workspace: Switched
    sandbox: Switched
    peer_bounds: Mapping[str, Mapping[str, Any]]
    parallel_children: int
    answer_limit: int | None
    recheck: Literal["each_call", "until_approved"]
    route: str | None


class Harness:
    """Holds a deployment's agents. Times are seconds or a `timedelta`; a size of 0 means no cap."""

    def __init__(
        self,
        *,
        models: Mapping[str, Model | str] | None = None,
        temperature: float | None = None,
        tool_output_limit: int = 8000,
        max_result_bytes: int = 2 * 1024 * 1024,
        model_timeout: float | timedelta = timedelta(minutes=13),
        tool_timeout: float | timedelta = timedelta(minutes=9),
        policy_timeout: float | timedelta = timedelta(minutes=1),
        hook_timeout: float | timedelta = 30,
        score_timeout: float | timedelta = MAX_SCORE_SECONDS,
        refine: Mapping[str, Any] | None = None,
        consolidation: Mapping[str, Any] | None = None,
        on_live: Callable[[RunInfo, dict[str, Any]], object] | None = None,
        prices: Mapping[str, Mapping[str, float]] | None = None,
        strict_deps: bool = False,
    ) -> None:
        if tool_output_limit < 0 or max_result_bytes < 0:
            raise ValueError("`tool_output_limit` and `max_result_bytes` cannot be negative; 0 means no cap.")
        self.models = dict(models or {})
        self.temperature = temperature
        self.tool_output_limit = tool_output_limit
        self.max_result_bytes = max_result_bytes
        self.model_timeout = _seconds("model_timeout", model_timeout)
        self.tool_timeout = _seconds("tool_timeout", tool_timeout)
        self.policy_timeout = _seconds("policy_timeout", policy_timeout)
        self.hook_timeout = _seconds("hook_timeout", hook_timeout)
        self.score_timeout = _seconds("score_timeout", score_timeout)
        if self.score_timeout > MAX_SCORE_SECONDS:
            raise ValueError("`score_timeout` is 13 minutes at most.")
        self.refine = Refiners.model_validate(refine or {})
        self._scorers: dict[str, tuple[Scorer, bool]] = {
            "exact_match": (ExactMatch(), False),
            "json_schema": (JsonSchema(), False),
        }
        self._consolidation = Consolidation.model_validate(consolidation or {})
        self._schedules: dict[str, Schedule] = {}
        self._peers: dict[str, DurablePeer] = {}
        self.on_live = on_live
        self.strict_deps = strict_deps
        self.prices = {model: Price.model_validate(price) for model, price in (prices or {}).items()}
        self._definitions: dict[str, Definition] = {}

    def add(
        self,
        agent: AbstractAgent[Any, Any] | AgentSpec,
        *,
        policy: Policy | Sequence[Policy] = (),
        deps: Callable[[RunInfo], Any] | None = None,
        input_factory: Callable[[RunInfo, Any], Any] | None = None,
        accept_capabilities: Sequence[type] = (),
        build: Mapping[str, Any] | None = None,
        **profile: Unpack[ProfileArguments],
    ) -> None:
        """Offer an agent, a `Preset` or a spec under its `name`. `build` holds keywords for `Agent.from_spec`."""
        policies = (policy,) if callable(policy) else tuple(policy)
        from_preset: dict[str, Any] = {}
        if isinstance(agent, Preset):
            from_preset = {name: getattr(agent, name) for name in Profile.model_fields}
            policies += (agent.policy,) if agent.policy else ()
        if isinstance(agent, AgentSpec):
            agent = build_agent(agent, build or {})
        elif build:
            raise TypeError("`build` is for a preset or a spec; this agent is already built.")
        definition = Definition(agent, Profile.model_validate(from_preset | profile), policies, deps, input_factory)
        self._offer(definition, accept_capabilities)

    @overload
    def workflow(self, function: Body, /) -> Body: ...

    @overload
    def workflow(
        self,
        /,
        *,
        name: str | None = None,
        policy: Policy | Sequence[Policy] = (),
        deps: Callable[[RunInfo], Any] | None = None,
        **bounds: Unpack[WorkflowArguments],
    ) -> Callable[[Body], Body]: ...

    def workflow(
        self,
        function: Body | None = None,
        /,
        *,
        name: str | None = None,
        policy: Policy | Sequence[Policy] = (),
        deps: Callable[[RunInfo], Any] | None = None,
        **bounds: Unpack[WorkflowArguments],
    ) -> Body | Callable[[Body], Body]:
        """Offer an async function as a kind, under its own name. The policy and bounds bind the agents that it runs."""
        if unknown := bounds.keys() - WorkflowArguments.__optional_keys__:
            raise TypeError(
                f"A workflow takes no `{min(unknown)}`. Give it to `harness.add`, for the agent that needs it."
            )

        def offer(body: Body) -> Body:
            function, policies = Function(body), (policy,) if callable(policy) else tuple(policy)
            if function.takes_deps != bool(deps):
                raise TypeError("A workflow has a parameter named `deps` if, and only if, it is given `deps=`.")
            stand_in = Agent(name=name or body.__name__, description=inspect.getdoc(body))
            self._offer(Definition(stand_in, Profile.model_validate(bounds), policies, deps, None, function))
            return body

        return offer(function) if function else offer

    def _offer(self, definition: Definition, accept_capabilities: Sequence[type] = ()) -> None:
        name = definition.agent.name
        if not (name and re.fullmatch(KIND_PATTERN, name)):
            raise ValueError(f"An agent needs a `name` of 1 to 64 of a-z, 0-9, _ and -; this one has {name!r}.")
        if name in self._definitions:
            raise ValueError(f"This harness already has an agent named {name!r}.")
        _check(definition)
        refuse_unsteppable(definition.agent, accept_capabilities)
        self._definitions[name] = definition

    def schedule(self, name: str, kind: str, *, tenant: str | None = None, **heartbeat: Any) -> None:
        """Run ticks of an agent that was added, each on its own. The keywords are those of a `heartbeat`."""
        if not re.fullmatch(KIND_PATTERN, name) or name in self._schedules:
            raise ValueError(f"A schedule needs a name of its own, of 1 to 64 of a-z, 0-9, _ and -; not {name!r}.")
        if kind not in self._definitions:
            raise ValueError(f"Add an agent named {kind!r} before you schedule it.")
        schedule = Schedule(kind=kind, tenant=tenant, **heartbeat)
        limits_of(self._definitions[kind].profile).narrowed(schedule.bounds)
        self._schedules[name] = schedule

    def scorer(self, id: str, scorer: Scorer, *, judge: bool = False) -> None:
        """A later one of an id wins. A function of your own that calls `attempt.ask` is a `judge`."""
        if not (re.fullmatch(KIND_PATTERN, id) and callable(scorer)):
            raise ValueError(f"A scorer is a function, with an id of 1 to 64 of a-z, 0-9, _ and -; not {id!r}.")
        self._scorers[id] = scorer, judge or isinstance(scorer, Judge)

    def peer(
        self,
        name: str,
        agent_id: str,
        *,
        description: str = "",
        reply_timeout: float | timedelta = timedelta(minutes=10),
        answer_limit: int | None = None,
    ) -> None:
        """Let mandates name a named agent of the run's tenant as a peer. It hides a kind of the same name."""
        if not re.fullmatch(KIND_PATTERN, name) or name in self._peers:
            raise ValueError(f"A peer needs a name of its own, of 1 to 64 of a-z, 0-9, _ and -; not {name!r}.")
        options = {"description": description, "reply_timeout": reply_timeout, "answer_limit": answer_limit}
        self._peers[name] = DurablePeer.model_validate({"agent_id": agent_id, **options})


def _check(definition: Definition) -> None:
    agent, policies = definition.agent, definition.policies
    if not all(map(callable, policies)):
        raise TypeError("`policy` takes `Rules`, a function, or a list of them.")
    if not (definition.deps is None or callable(definition.deps)):
        raise TypeError("`deps` takes a function that builds the dependencies, because each step needs its own.")
    if not (definition.input_factory is None or callable(definition.input_factory)):
        raise TypeError("`input_factory` takes a function of the run and its deps.")
    if definition.options(WorkspaceOptions).sandbox and not find_spec("pydantic_monty"):
        raise ImportError("`sandbox` needs the extra `outlast[sandbox]`.")
    ruled = {tool for rules in policies if isinstance(rules, Rules) for tool in rules.tools}
    if outputs := ruled & output_tool_names(agent):
        raise ValueError(f"{min(outputs)!r} is an output, which no policy can hold. Make it a tool to gate it.")
    for toolset in agent.toolsets:
        for tool in toolset.tools.values() if isinstance(toolset, FunctionToolset) else ():
            labels_of(tool.tool_def)
            retries_of(tool.tool_def)


def definition_of(harness: Harness, kind: str) -> Definition | None:
    return harness._definitions.get(kind)


def definitions_of(harness: Harness) -> Mapping[str, Definition]:
    return harness._definitions


def kind_of(harness: Harness, agent: AbstractAgent[Any, Any]) -> Definition | None:
    """If this very agent was added."""
    definition = harness._definitions.get(agent.name or "")
    return definition if definition and definition.agent is agent else None


def manifest_of(harness: Harness) -> Manifest:
    kinds = {name: definition.published() for name, definition in harness._definitions.items()}
    scorers = {id: is_judge for id, (_, is_judge) in harness._scorers.items()}
    more: Any = {"scorers": scorers, "schedules": harness._schedules, "consolidation": harness._consolidation}
    return Manifest(routes=[*harness.models], kinds=kinds, **more)


def durable_peer_of(harness: Harness, name: str) -> DurablePeer | None:
    return harness._peers.get(name)


def scorer_of(harness: Harness, id: str) -> Scorer | None:
    return harness._scorers[id][0] if id in harness._scorers else None


def schedule_of(harness: Harness, name: str) -> Schedule | None:
    return harness._schedules.get(name)


def _seconds(name: str, time: float | timedelta) -> float:
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not seconds > 0:
        raise ValueError(f"`{name}` must be longer than zero.")
    return seconds
