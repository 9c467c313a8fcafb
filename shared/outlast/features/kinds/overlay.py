"""An overlay: the parts of a profile that can change with no deploy."""

import hashlib
import json
from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from outlast.engine.workflow import Json
from outlast.features.skills import Skills
from outlast.loop.limits import Count, Limits, Options, Positive, Stored
from outlast.loop.manifest import Kind
from outlast.loop.names import DEFAULT_MODEL, Label, Labels

Text = Annotated[str, Field(min_length=1, max_length=100_000)]


class Refused(ValueError):
    pass


class OverlayBounds(Options):
    max_steps: Count | None = None
    max_total_tokens: Positive | None = None
    max_output_tokens: Positive | None = None


class Ceilings(Options):
    """What is not given is the profile's."""

    max_steps: Positive | None = None
    max_total_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    models: Annotated[Labels, Field(min_length=1, max_length=64)] | None = None

    def check(self, bounds: Json, model: str | None, limits: Limits, route: str | None) -> None:
        """`limits` and `route` stand in for the ceilings that are not given."""
        for name in OverlayBounds.model_fields.keys() & bounds.keys():
            ceiling = getattr(self, name) or getattr(limits, name)
            if ceiling is not None and (bounds[name] is None or bounds[name] > ceiling):
                raise Refused(f"`{name}` is above its ceiling of {ceiling}")
        if model and model not in (self.models or [route or DEFAULT_MODEL]):
            raise Refused(f"the model {model!r} is not among the ceilings' models")


class Overlay(Stored):
    system: Text | None = None
    guardrails: Text | None = None
    tool_guidance: Annotated[dict[Label, Text], Field(max_length=256)] | None = None
    skills: Skills | None = None
    model: Label | None = None
    bounds: OverlayBounds | None = None
    read_only: bool | None = None

    @property
    def parts(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    @property
    def own_bounds(self) -> Json:
        return dict(self.parts.get("bounds", {})) | ({"read_only": True} if self.read_only else {})

    def over(self, limits: Limits) -> Limits:
        return limits.model_copy(update=self.own_bounds)

    def changes_from(self, other: "Overlay") -> Json:
        """Each part that differs, with both values. One that has no effect counts as absent."""
        before, after = (
            {name: part for name, part in each.parts.items() if part not in ({}, False)} for each in (other, self)
        )
        changed = [name for name in Overlay.model_fields if before.get(name) != after.get(name)]
        return {name: {"from": before.get(name), "to": after.get(name)} for name in changed}

    def check(self, kind: Kind, routes: Collection[str], ceilings: Ceilings) -> None:
        if kind.tools is not None and (unknown := {*(self.tool_guidance or ())} - {*kind.tools}):
            raise Refused(f"the agent has no tool {min(unknown)!r}")
        if self.model not in (None, DEFAULT_MODEL, *routes):
            raise Refused(f"there is no model named {self.model!r}")
        if self.read_only is False and kind.limits.read_only:
            raise Refused("`read_only` can be set, but never cleared")
        if self.system and not kind.prompt_can_change:
            raise Refused("`system` cannot replace the prompt of a wrapped agent")
        ceilings.check(self.own_bounds, self.model, kind.limits, kind.route)
