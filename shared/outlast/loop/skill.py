"""A skill, as a profile or an overlay declares it."""

from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from outlast.loop.limits import Options
from outlast.loop.mandate import KIND_PATTERN

MAX_SKILL_BYTES = 32 * 1024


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
