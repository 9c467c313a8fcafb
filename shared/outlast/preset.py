"""An agent and its profile as data, to keep in a YAML file."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from pydantic import ConfigDict
from pydantic_ai import Agent, AgentSpec

from outlast.bridge.healing import SelfHealing
from outlast.loop.policy import Rules

if TYPE_CHECKING:  # which cannot follow how the list of features makes it
    from outlast.features import agents, delivery, episodes, followups, memory, mesh, reset, shortening, skills
    from outlast.features.spend import SpendOptions
    from outlast.features.workspace import WorkspaceOptions
    from outlast.loop.profile import LoopProfile

    class Profile(
        agents.AgentOptions,
        delivery.DeliveryOptions,
        episodes.EpisodeOptions,
        followups.FollowupOptions,
        memory.MemoryOptions,
        mesh.MeshOptions,
        reset.ResetOptions,
        shortening.ShorteningOptions,
        skills.SkillOptions,
        SpendOptions,
        WorkspaceOptions,
        LoopProfile,
    ): ...
else:
    from outlast.loop.definition import Profile


class Preset(AgentSpec, Profile):
    """Pydantic AI's `AgentSpec`, with `system_prompt`, `policy` and the plain keywords of `harness.add`."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True)

    system_prompt: str | list[str] | None = None
    policy: Rules | None = None

    @classmethod
    def from_file(cls, path: Path | str, fmt: Literal["yaml", "json"] | None = None) -> Self:
        return cast(Self, super().from_file(path, fmt))

    def with_updates(self, updates: Mapping[str, Any] | None = None, /, **fields: Any) -> Self:
        """A validated copy. Each update replaces a whole top-level field."""
        names = {field.alias: name for name, field in type(self).model_fields.items() if field.alias}
        changed: dict[str, Any] = {}
        for key, value in (*(updates or {}).items(), *fields.items()):
            if (name := names.get(key, key)) in changed:
                raise ValueError(f"`{name}` is given twice.")
            changed[name] = value
        kept = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(deepcopy(kept | changed))


def build_agent(spec: AgentSpec, arguments: Mapping[str, Any]) -> Agent[Any, Any]:
    if "output_type" in arguments and spec.output_schema is not None:
        raise ValueError("The output is declared twice: by `output_type`, and by the spec's `output_schema`.")
    own: dict[str, Any] = {"defer_model_check": True, "system_prompt": getattr(spec, "system_prompt", None) or ()}
    types = [SelfHealing, *arguments.get("custom_capability_types", ())]
    own |= {**arguments, "custom_capability_types": list(dict.fromkeys(types))}
    agent: Agent[Any, Any] = Agent.from_spec(spec.model_copy(deep=True), **own)
    return agent
