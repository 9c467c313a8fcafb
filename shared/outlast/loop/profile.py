"""How one kind of agent may run: the keywords of `harness.add`, which a preset can hold too."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypeAlias, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.agent import AbstractAgent

from outlast.bridge.members import tool_names
from outlast.loop.heartbeat import ProfileHeartbeat
from outlast.loop.lasting import Episodes, Followups, Memory, Sandbox, Workspace
from outlast.loop.limits import PLAIN, Bounds, Count, Limits, Options, Positive, Seconds
from outlast.loop.mandate import FlowRules, Label, Mandate, Name, ParallelChildren, PeerBounds, Recheck
from outlast.loop.manifest import Kind
from outlast.loop.skill import Skills

# `True` is the feature with its defaults.
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)
_LogIfTrue = BeforeValidator(lambda value: "log" if value is True else None if value is False else value)
Switched: TypeAlias = bool | Mapping[str, Any] | None


class ModelRecovery(Options):
    max_attempts: Annotated[int, Field(ge=1, le=100)] = 5
    initial_delay: Seconds = 1
    max_delay: Seconds = 30
    continuation_prompt: str = Field("Your last reply was cut off. Give the whole of it again.", min_length=1)


class ColdStartFilter(Options):
    idle_seconds: Seconds = 3600
    max_chars: Positive = 2000
    keep_chars: Count = 800  # at each end


class ContextReset(Options):
    max_resets: Count = 3
    reset_at_percent: Annotated[int, AfterValidator(lambda percent: min(100, max(1, percent)))] = 80
    max_notes_bytes: Positive = 8192


class ResponseCache(Options):
    scope: Literal["tenant", "shared"] = "tenant"
    namespace: str = ""
    max_age: Seconds | None = None


Rate = Annotated[Decimal, Field(ge=0, le=1_000_000)]


class Price(Options):
    """US dollars for a million tokens."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None


class Refiners(Options):
    """The routes of a refine run's stages. A proposer or composer with none uses the agent's own model."""

    proposer: Label | None = None
    composer: Label | None = None
    selector: Label | None = None
    templates: dict[Literal["INV", "DOM", "compose", "select"], str] = {}  # noqa: RUF012

    def route_of(self, role: str) -> str | None:
        return {"compose": self.composer or self.proposer, "select": self.selector}.get(role, self.proposer)


class ModelCharacteristics(Options):
    context_window_tokens: Positive | None = None
    compaction_threshold: float = Field(default=0.9, gt=0, le=1)


class Profile(Bounds):
    allow_system: bool = False
    allow_history: bool = False
    allow_run_override: bool = False
    deferred_tools_supported: bool = True
    toolset_instructions: bool = True
    session_header: bool = True
    prompt_cache_key: bool = True
    guidance: dict[str, str] = {}  # noqa: RUF012
    skills: Skills = ()
    model_characteristics: ModelCharacteristics = ModelCharacteristics()
    cold_start_filter: Annotated[ColdStartFilter | None, Switch] = ColdStartFilter()
    model_recovery: Annotated[ModelRecovery | None, Switch] = None
    context_reset: Annotated[ContextReset | None, Switch] = None
    response_cache: Annotated[ResponseCache | None, Switch] = None
    window: Positive = 200
    heartbeat: ProfileHeartbeat | None = None
    followups: Annotated[Followups | None, Switch] = None
    deliver: Annotated[Literal["log", "webhook"] | SkipJsonSchema[Callable[..., Any]] | None, _LogIfTrue] = None
    memory: Annotated[Memory | None, Switch] = None
    unattended_memory_writes: bool = False
    episodes: Annotated[Episodes | None, Switch] = None
    workspace: Annotated[Workspace | None, Switch] = None
    sandbox: Annotated[Sandbox | None, Switch] = None
    mandate: Annotated[Mandate | None, Switch] = None
    peer_bounds: PeerBounds = {}  # noqa: RUF012
    parallel_children: ParallelChildren = 0
    answer_limit: Positive | None = None
    flow_rules: FlowRules = ()
    recheck: Recheck = "each_call"
    route: Label | None = None
    mesh: Name | None = None
    tenant: str | None = Field(None, pattern=PLAIN)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.episodes and not (self.memory and self.memory.keep == "store"):
            raise ValueError("`episodes` need `memory` that is kept in the store")
        if self.episodes and self.memory and self.episodes.facts_block not in self.memory.blocks:
            raise ValueError(f"`memory` has no block {self.episodes.facts_block!r} for the episodes' facts")
        if self.mandate and self.mandate.chain:
            raise ValueError("a profile's mandate is a root's, so it has no `chain`")
        if self.heartbeat:
            limits_of(self).narrowed(self.heartbeat.bounds)
        return self


def limits_of(profile: Profile) -> Limits:
    """Not a property, which `Preset` would inherit and make public."""
    attempts = {"model_attempts": profile.model_recovery.max_attempts} if profile.model_recovery else {}
    return Limits.model_validate({name: getattr(profile, name) for name in Bounds.model_fields} | attempts)


class ProfileArguments(TypedDict, total=False):
    """`Profile`, as a caller may write it."""

    max_steps: int
    max_total_tokens: int | None
    max_output_tokens: int | None
    budget_tokens: int | None
    budget_usd_micros: int | None
    approval_timeout: float | timedelta
    max_request_bytes: int
    read_only: bool
    loop_guard: bool
    usage_limits: UsageLimits | Mapping[str, Any] | None
    allow_system: bool
    allow_history: bool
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
    mandate: Switched
    peer_bounds: Mapping[str, Mapping[str, Any]]
    parallel_children: int
    answer_limit: int | None
    flow_rules: str | Sequence[str | Mapping[str, Any]]
    recheck: Recheck
    route: str | None
    mesh: str | None
    tenant: str | None


def may_consolidate(profile: Profile) -> bool:
    """A model that is no route cannot be in a mandate's list."""
    model = profile.episodes and profile.episodes.model
    route = (model if isinstance(model, str) else "") if model else profile.route
    return (
        not profile.mandate or profile.mandate.models is None or (route != "" and profile.mandate.allows_model(route))
    )


def publish(agent: AbstractAgent[Any, Any], profile: Profile, input_factory: Callable[..., Any] | None) -> Kind:
    return Kind(
        limits=limits_of(profile),
        allow_system=profile.allow_system,
        allow_history=profile.allow_history,
        allow_run_override=profile.allow_run_override,
        has_input_factory=input_factory is not None,
        skills=[skill.name for skill in profile.skills],
        window=profile.window,
        heartbeat=profile.heartbeat,
        memory=profile.memory,
        episodes=profile.episodes if may_consolidate(profile) else None,
        mandate=profile.mandate,
        mesh=profile.mesh,
        tenant=profile.tenant,
        route=profile.route,
        tools=tool_names(agent),
        prompt_can_change=isinstance(agent, Agent),
        parallel_children=profile.parallel_children,
    )
