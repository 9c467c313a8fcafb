"""Memory in a run: shown as it was at the segment's start, and edited with one tool."""

from copy import deepcopy
from typing import Literal

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.features.agents import AgentFacts
from outlast.features.memory import (
    Blocks,
    MemoryFacts,
    MemoryKept,
    MemoryOptions,
    MemoryTask,
    entries,
    may_write_memory,
    scope_of_agent,
    store,
)
from outlast.features.memory.entries import REFUSALS, SUCCESSES
from outlast.features.memory.store import Scope
from outlast.loop.context import current_call
from outlast.loop.hooks import BuiltIn, Offered, Prepared, StepHooks
from outlast.loop.step import CURRENT_STEP, Step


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
    options = step.options(MemoryOptions)
    assert options.memory
    if not may_write_memory(step.state.limits, options):
        raise ToolFailed("Nothing changed: a read-only or unattended run cannot write memory.")
    if not (room := options.memory.blocks.get(block)):
        raise ToolFailed(f"There is no such block. There are: {', '.join(options.memory.blocks)}.")

    def apply(blocks: Blocks) -> str:
        if action == "add":
            return entries.add(blocks, block, room, content, step.labels)
        return entries.change(blocks, block, room, old_text, content if action == "replace" else None, step.labels)

    if (state := MemoryKept.of(step.transcript.kept).memory) is not None:  # so it commits with this call's result
        outcome = apply(blocks := deepcopy(state))
        step.pending.kept |= MemoryKept(memory=blocks)
        step.pending.facts |= MemoryFacts(memory_edited=True)
    else:
        run_id, scope = step.claim.run.id, MemoryTask.of(step.task).memory_scope
        assert scope
        with step.our_own_work():
            id = store.open_for(step.engine, run_id, Scope(step.claim.run.tenant, scope))
            edited = store.edit(step.engine, id, run_id, current_call().key, lambda edit: {"is": apply(edit.blocks)})
        outcome = edited["is"] if edited else "reset"
    if outcome in REFUSALS:
        raise ToolFailed(REFUSALS[outcome])
    return SUCCESSES[outcome]


TOOL = Tool(memory, metadata={"effect": "internal"})


class OfferMemory(StepHooks):
    def prepare(self, step: Step) -> Prepared | None:
        agent, scope = AgentFacts.of(step.facts), MemoryTask.of(step.task).memory_scope
        if not ((options := step.options(MemoryOptions).memory) and (scope or agent.op)):
            return None
        scope = scope_of_agent(step.task.agent) if agent.op and step.task.agent else scope
        if as_state := agent.op and options.keep == "state":
            holder = agent.holder_of("memory", step.claim.run.parent)
            found = holder and step.worker.transcripts.find(holder)
            blocks = (MemoryKept.of(found[1].kept).memory if found else None) or {}
        elif scope:
            stored = store.find(step.engine, Scope(step.claim.run.tenant, scope))
            blocks = stored.blocks if stored else {}
        else:
            return None
        return Prepared(
            task=MemoryTask(memory_scope=scope, memory=blocks),
            kept=MemoryKept(memory=blocks) if as_state else {},
            labels=[*entries.labels_of_entries(blocks)],
        )

    def offer(self, step: Step) -> Offered | None:
        if not (options := step.options(MemoryOptions).memory):
            return None
        blocks = MemoryTask.of(step.task).memory
        return Offered(
            tools=[BuiltIn(TOOL, offered=blocks is not None, outlives_run=True)],
            sections=() if blocks is None else [entries.as_prompt(blocks, options.blocks)],
        )
