"""Skills: the model is shown their summaries, and reads a body when it needs one."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from outlast.loop.feature import Feature
from outlast.loop.limits import Options
from outlast.loop.names import KIND_PATTERN
from outlast.loop.stored import AGENT_RUNS, FORK, REPEAT, View

MAX_SKILL_BYTES = 32 * 1024
LOAD_SKILL = "load_skill"


class Skill(Options):
    name: str = Field(pattern=KIND_PATTERN)
    summary: str = Field(pattern=r"^[^\x00-\x1f\x7f-\x9f\u2028\u2029]{1,200}$")  # one line
    body: str

    @field_validator("body")
    @classmethod
    def _fits(cls, body: str) -> str:
        if len(body.encode()) > MAX_SKILL_BYTES:
            raise ValueError(f"a skill's body is {MAX_SKILL_BYTES:,} bytes at most")
        return body


def _named_once(skills: tuple[Skill, ...]) -> tuple[Skill, ...]:
    if len({skill.name for skill in skills}) < len(skills):
        raise ValueError("two skills have the same name")
    return skills


Skills = Annotated[tuple[Skill, ...], Field(max_length=32, strict=False), AfterValidator(_named_once)]


class SkillOptions(Options):
    skills: Skills = ()


class SkillTask(View):
    skills: Annotated[Sequence[str] | None, FORK | REPEAT] = None  # which of the agent's to offer


FEATURE = Feature(
    __name__,
    passes_on=AGENT_RUNS,
    after=["workspace"],
    options=SkillOptions,
    publish=lambda options: {"skills": [skill.name for skill in options.skills]},
    task=SkillTask,
    step=[".step:OfferSkills"],
    api=[".routes:SkillsApi"],
)
