"""Memory in a run: shown as it was at the segment's start, and edited with one tool."""

from copy import deepcopy
from typing import Literal

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.engine.worker import Outcome
from outlast.loop.context import current_call
from outlast.loop.step import CURRENT_STEP, Proceed, Setup, Step
from outlast.memory import entries, store
from outlast.memory.entries import REFUSALS, SUCCESSES, Blocks
from outlast.memory.store import Scope


def memory(
    action: Literal["add", "replace", "remove"], block: str = "memory", content: str = "", old_text: str = ""
) -> str:
    """Edit the notes that you keep from one conversation to the next. An edit shows from the next one.

    Args:
        action: What to do.
        block: One of those under Memory.
        content: The new entry, to add or to replace with.
        old_text: To replace or remove: text that is in exactly one entry.
    """
    step = CURRENT_STEP.get()
    assert step.profile.memory
    if not step.may_write_memory:
        raise ToolFailed("Nothing changed: a read-only or unattended run cannot write memory.")
    if not (room := step.profile.memory.blocks.get(block)):
        raise ToolFailed(f"There is no such block. There are: {', '.join(step.profile.memory.blocks)}.")

    def apply(blocks: Blocks) -> str:
        if action == "add":
            return entries.add(blocks, block, room, content, step.labels)
        return entries.change(blocks, block, room, old_text, content if action == "replace" else None, step.labels)

    if "memory" in step.transcript.kept:  # it is kept as state, so it commits with this call's result
        outcome = apply(blocks := deepcopy(step.transcript.kept["memory"]))
        step.kept["memory"], step.facts["memory_edited"] = blocks, True
    else:
        run_id = step.claim.run.id
        with step.our_own_work():
            id = store.open_for(step.engine, run_id, _scope(step, step.transcript.task))
            edited = store.edit(step.engine, id, run_id, current_call().key, lambda edit: {"is": apply(edit.blocks)})
        outcome = edited["is"] if edited else "reset"
    if outcome in REFUSALS:
        raise ToolFailed(REFUSALS[outcome])
    return SUCCESSES[outcome]


TOOL = Tool(memory, metadata={"effect": "internal"})


def offer_memory(step: Step, proceed: Proceed) -> list[Outcome]:
    task = step.transcript.task
    if options := step.profile.memory:
        step.opening.toolbox.reserved.add(TOOL.name)
        if "memory_scope" in task or "op" in step.state.facts:
            step.setups.append(_read)
        if "memory" in task:
            step.opening.toolbox.built_in.append(TOOL)
            step.opening.instructions.append(entries.as_prompt(task["memory"], options.blocks))
    return proceed()


def _read(step: Step, setup: Setup) -> None:
    task = step.transcript.task | setup.task
    if "memory" in step.kept:
        setup.task["memory"] = step.kept["memory"]
    elif "memory_scope" in task:
        stored = store.find(step.engine, _scope(step, task))
        setup.task["memory"] = stored.blocks if stored else {}
    step.new_labels |= entries.labels_in(setup.task.get("memory", {}))


def _scope(step: Step, task: dict[str, str]) -> Scope:
    return Scope(step.claim.run.tenant, task["memory_scope"])
