"""Skills: the model is shown their summaries, and reads a body when it needs one."""

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.engine.worker import Outcome
from outlast.loop.skill import Skill
from outlast.loop.step import CURRENT_STEP, Proceed, Step


def _selected(step: Step) -> dict[str, Skill]:
    names = step.transcript.task.get("skills")
    return {skill.name: skill for skill in step.profile.skills if names is None or skill.name in names}


async def load_skill(name: str) -> str:
    """Read the whole of a skill that is listed under Skills."""
    skills = _selected(CURRENT_STEP.get())
    if name not in skills:
        raise ToolFailed(f"There is no such skill. There are: {', '.join(skills)}.")
    return skills[name].body


LOAD_SKILL = Tool(load_skill, metadata={"effect": "read_only"})


def offer_skills(step: Step, proceed: Proceed) -> list[Outcome]:
    step.opening.toolbox.reserved.add(LOAD_SKILL.name)
    if skills := _selected(step):
        step.opening.toolbox.built_in.append(LOAD_SKILL)
        listed = "".join(f"\n- {skill.name}: {skill.summary}" for skill in skills.values())
        step.opening.instructions.append(f"## Skills\nRead one with `load_skill` before you use it.{listed}")
    return proceed()
