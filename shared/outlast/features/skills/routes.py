"""Let a run choose among its agent's skills."""

from pydantic import BaseModel, Field

from outlast.api.hooks import ApiHooks
from outlast.api.problems import Problem
from outlast.engine.workflow import Json
from outlast.features.skills import SkillTask
from outlast.loop.limits import Options
from outlast.loop.manifest import Kind
from outlast.loop.names import Plain


class _Start(BaseModel):
    skills: list[Plain] | None = Field(None, max_length=32, description="Which of the agent's to offer.")


class _Published(Options):
    skills: list[str]


class SkillsApi(ApiHooks):
    fields = _Start

    def check(self, kind: Kind, task: Json) -> None:
        if unknown := {*(SkillTask.of(task).skills or ())} - {*kind.options(_Published).skills}:
            raise Problem(422, "unknown_skill", f"This agent has no skill named {min(unknown)!r}.")
