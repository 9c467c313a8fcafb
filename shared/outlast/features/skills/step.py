"""List a run's skills in its prompt, and offer the tool that reads one."""

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.features.skills import LOAD_SKILL, Skill, SkillOptions, SkillTask
from outlast.loop.hooks import BuiltIn, Offered, StepHooks
from outlast.loop.step import CURRENT_STEP, Step


def _selected(step: Step) -> dict[str, Skill]:
    names = SkillTask.of(step.task).skills
    return {skill.name: skill for skill in step.options(SkillOptions).skills if names is None or skill.name in names}


async def load_skill(name: str) -> str:
    """Read the whole of a skill that is listed under Skills."""
    skills = _selected(CURRENT_STEP.get())
    if name not in skills:
        raise ToolFailed(f"There is no such skill. There are: {', '.join(skills)}.")
    return skills[name].body


TOOL = Tool(load_skill, name=LOAD_SKILL, metadata={"effect": "read_only"})


class OfferSkills(StepHooks):
    def offer(self, step: Step) -> Offered:
        listed = "".join(f"\n- {skill.name}: {skill.summary}" for skill in _selected(step).values())
        return Offered(
            tools=[BuiltIn(TOOL, offered=bool(listed), needs_mandate=False, harmless=True)],
            sections=[f"## Skills\nRead one with `load_skill` before you use it.{listed}"] if listed else (),
        )
