"""One attempt at a stage of a refine job is a run of an agent of ours, which can only read its evidence."""

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.features.refine import RefineFacts, RefineTask
from outlast.features.refine.prompts import TEMPLATES
from outlast.loop.hooks import Offered, Resolved, StepHooks
from outlast.loop.step import CURRENT_STEP, Step
from outlast.loop.stored import HELPER


async def read_evidence(path: str) -> str:
    """Read one of the files that the mission lists."""
    files = RefineTask.of(CURRENT_STEP.get().task).files
    if path not in files:
        raise ToolFailed("The mission lists no such file.")
    return files[path]


TOOL = Tool(read_evidence, metadata={"effect": "read_only"})


class RunAsStage(StepHooks):
    def resolve(self, step: Step) -> Resolved | None:
        if not (role := RefineFacts.of(step.facts).stage):
            return None
        templates = TEMPLATES | step.harness.refine.templates
        instructions = "\n\n".join(filter(None, [templates[role], RefineTask.of(step.task).setting]))
        return Resolved(heirs=[HELPER], own_agent={"instructions": instructions, "tools": [TOOL]})

    def offer(self, step: Step) -> Offered | None:
        return Offered(whole_results=True) if RefineFacts.of(step.facts).stage else None
