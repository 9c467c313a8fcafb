"""One kind of agent: the user's code, and the profile that it runs under."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

from pydantic import create_model, model_validator
from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent

from outlast.bridge.members import read_only_tool_names, tool_names
from outlast.loop.context import RunInfo
from outlast.loop.feature import features
from outlast.loop.function import Function
from outlast.loop.manifest import Kind
from outlast.loop.policy import Policy
from outlast.loop.profile import FeatureOptions, LoopProfile, limits_of


class _Checked(LoopProfile):
    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for feature in features():
            if feature.check:
                feature.check(self)
        return self


# All the keywords of `harness.add` that a preset can hold too.
Profile: Any = create_model("Profile", __base__=(*(f.options for f in features() if f.options), _Checked))


@dataclass(frozen=True)
class Definition:
    agent: AbstractAgent[Any, Any]
    profile: LoopProfile
    policies: tuple[Policy, ...]
    deps: Callable[[RunInfo], Any] | None
    input_factory: Callable[[RunInfo, Any], Any] | None
    function: Function | None = None  # if the kind is one. Its agent then only has its name.

    def options(self, kind: type[FeatureOptions]) -> FeatureOptions:
        return cast(FeatureOptions, self.profile)

    def published(self) -> Kind:
        profile = self.profile
        return Kind(
            limits=limits_of(profile),
            allow_system=profile.allow_system,
            allow_history=profile.allow_history,
            allow_run_override=profile.allow_run_override,
            has_input_factory=self.input_factory is not None,
            tenant=profile.tenant,
            route=profile.route,
            tools=tool_names(self.agent),
            read_only_tools=read_only_tool_names(self.agent),
            prompt_can_change=isinstance(self.agent, Agent) and not self.function,
            function=self.function.signature if self.function else None,
            **{name: value for f in features() if f.publish for name, value in f.publish(profile).items()},
        )
