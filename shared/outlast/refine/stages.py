"""One attempt at a stage of a refine job is a run of an agent of ours, which can only read its evidence."""

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.engine.worker import Outcome
from outlast.loop.aside import stand_in
from outlast.loop.step import CURRENT_STEP, Proceed, Step
from outlast.refine.prompts import TEMPLATES


async def read_evidence(path: str) -> str:
    """Read one of the files that the mission lists."""
    files: dict[str, str] = CURRENT_STEP.get().transcript.task["files"]
    if path not in files:
        raise ToolFailed("The mission lists no such file.")
    return files[path]


TOOL = Tool(read_evidence, metadata={"effect": "read_only"})


def run_as_stage(step: Step, proceed: Proceed) -> list[Outcome]:
    if role := step.state.facts.get("stage"):
        instructions = [(TEMPLATES | step.harness.refine.templates)[role], step.transcript.task.get("setting")]
        stand_in(step, None, instructions="\n\n".join(filter(None, instructions)), tools=[TOOL])
        step.cuts_results = False
    return proceed()
