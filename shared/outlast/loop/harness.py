"""The user's agents, and how each may run."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic_ai import FunctionToolset, UsageLimits
from pydantic_ai.agent import AbstractAgent

from outlast.bridge.refusal import output_tool_names, refuse_unsteppable
from outlast.loop.context import RunInfo
from outlast.loop.limits import Limits
from outlast.loop.manifest import KIND_PATTERN, Kind, Manifest
from outlast.loop.policy import Policy, Rules
from outlast.loop.tools import effect_of

_DEFAULT = Limits()


@dataclass(frozen=True)
class Profile:
    agent: AbstractAgent[Any, Any]
    kind: Kind
    policies: tuple[Policy, ...]
    deps: Callable[[RunInfo], Any] | None
    usage_limits: UsageLimits
    deferred_tools_supported: bool


class Harness:
    """Holds a deployment's agents. Times are seconds or a `timedelta`; a size of 0 means no cap."""

    def __init__(
        self,
        *,
        temperature: float | None = None,
        tool_output_limit: int = 8000,
        max_result_bytes: int = 2 * 1024 * 1024,
        model_timeout: float | timedelta = timedelta(minutes=13),
        tool_timeout: float | timedelta = timedelta(minutes=9),
        policy_timeout: float | timedelta = timedelta(minutes=1),
    ) -> None:
        if tool_output_limit < 0 or max_result_bytes < 0:
            raise ValueError("`tool_output_limit` and `max_result_bytes` cannot be negative; 0 means no cap.")
        self.temperature = temperature
        self.tool_output_limit = tool_output_limit
        self.max_result_bytes = max_result_bytes
        self.model_timeout = _seconds("model_timeout", model_timeout)
        self.tool_timeout = _seconds("tool_timeout", tool_timeout)
        self.policy_timeout = _seconds("policy_timeout", policy_timeout)
        self._profiles: dict[str, Profile] = {}

    def add(
        self,
        agent: AbstractAgent[Any, Any],
        *,
        policy: Policy | Sequence[Policy] = (),
        deps: Callable[[RunInfo], Any] | None = None,
        max_steps: int = _DEFAULT.max_steps,
        max_total_tokens: int | None = None,
        max_output_tokens: int | None = None,
        approval_timeout: float | timedelta = _DEFAULT.approval_timeout,
        max_request_bytes: int = _DEFAULT.max_request_bytes,
        read_only: bool = False,
        loop_guard: bool = True,
        usage_limits: UsageLimits | None = None,
        allow_system: bool = False,
        allow_history: bool = False,
        deferred_tools_supported: bool = True,
        accept_capabilities: Sequence[type] = (),
    ) -> None:
        """Offer an agent under its `name`. A run may narrow these settings, but never widen them."""
        name = agent.name or ""
        if not re.fullmatch(KIND_PATTERN, name):
            raise ValueError(f"An agent needs a `name` of 1 to 64 of a-z, 0-9, _ and -; this one has {agent.name!r}.")
        if name in self._profiles:
            raise ValueError(f"This harness already has an agent named {name!r}.")
        policies = (policy,) if callable(policy) else tuple(policy)
        if not all(map(callable, policies)):
            raise TypeError("`policy` takes `Rules`, a function, or a list of them.")
        if deps is not None and not callable(deps):
            raise TypeError("`deps` takes a function that builds the dependencies, because each step needs its own.")
        refuse_unsteppable(agent, accept_capabilities)
        ruled = {tool for rules in policies if isinstance(rules, Rules) for tool in rules.tools}
        if outputs := ruled & output_tool_names(agent):
            raise ValueError(f"{min(outputs)!r} is an output, which no policy can hold. Make it a tool to gate it.")
        for toolset in agent.toolsets:
            for tool in toolset.tools.values() if isinstance(toolset, FunctionToolset) else ():
                effect_of(tool.tool_def)
        limits = Limits(
            max_steps=max_steps,
            max_total_tokens=max_total_tokens,
            max_output_tokens=max_output_tokens,
            approval_timeout=_seconds("approval_timeout", approval_timeout),
            max_request_bytes=max_request_bytes,
            read_only=read_only,
            loop_guard=loop_guard,
        )
        kind = Kind(limits=limits, allow_system=allow_system, allow_history=allow_history)
        usage_limits = usage_limits or UsageLimits(request_limit=1000)
        self._profiles[name] = Profile(agent, kind, policies, deps, usage_limits, deferred_tools_supported)


def profile_of(harness: Harness, kind: str) -> Profile | None:
    return harness._profiles.get(kind)


def manifest_of(harness: Harness) -> Manifest:
    return Manifest(kinds={name: profile.kind for name, profile in harness._profiles.items()})


def _seconds(name: str, time: float | timedelta) -> float:
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not seconds > 0:
        raise ValueError(f"`{name}` must be longer than zero.")
    return seconds
