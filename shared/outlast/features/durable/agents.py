"""`await agent.run(...)` in durable code: a child run if the agent was added, and otherwise one step."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from copy import copy
from typing import Any

from pydantic_ai import AgentRunResult, RunUsage
from pydantic_ai.agent import AbstractAgent

from outlast import typed, wire
from outlast.bridge import messages as codec
from outlast.bridge.executions import in_place_of_every_run
from outlast.bridge.harness_capabilities import without_what_sub_agents_add
from outlast.bridge.members import prompt_of
from outlast.bridge.results import result_with
from outlast.bridge.submissions import answer_in, output_types
from outlast.engine.workflow import Json
from outlast.features.durable.children import run_as_a_child
from outlast.features.durable.journal import Note
from outlast.features.durable.steps import Call, current_frame, unstorable
from outlast.features.durable.tasks import FRAME, Frame
from outlast.harness import kind_of
from outlast.loop.definition import Definition
from outlast.loop.usage import counted, uncounted

OWN_DEPS: ContextVar[object] = ContextVar("outlast_own_deps", default=None)  # of the function or the tool
_FOR_A_CHILD = ("message_history", "usage", "usage_limits", "deps")


async def _run(
    original: Callable[..., Awaitable[Any]], agent: AbstractAgent[Any, Any], prompt: Any, **given: Any
) -> Any:
    frame = FRAME.get()
    assert frame
    child = kind_of(frame.entry.step.harness, agent)
    if not child and (frame.inline or frame.entry.loop is not asyncio.get_running_loop()):
        return await original(agent, prompt, **given)
    current_frame("agent.run")
    options = {
        name: value
        for name, value in without_what_sub_agents_add(given).items()
        if name in ("deps", "usage") or value not in (None, False, [], ())
    }
    if child:
        call, record = await _as_a_child(frame, child, prompt, options)
    else:
        call = Call(frame, "agent", agent.name or "agent", (prompt, None if agent.name else prompt_of(agent)))
        frame.entry.journal.claim(f"{call.id}.0.opened", call.known_as)  # it was a child before a deploy
        record = await call.run(lambda begin: _inline(original, agent, prompt, given, begin), inline=True)
    usage = given.get("usage") or RunUsage()
    usage.incr(uncounted(record["usage"]))
    frame.entry.replayed_usage.append((usage, record["usage"]))
    if "run" in record:
        call.note_failure()
        frame.entry.obstacles[record["run"]["run_id"]] = record["obstacle"]
        raise wire.RunNotCompleted(wire.Run.model_validate(record["run"]))
    declared = typed.union_of(output_types(agent, given.get("output_type")))
    return await call.read(lambda: _result(record, declared, usage))


async def _as_a_child(frame: Frame, child: Definition, prompt: Any, options: Json) -> tuple[Call, Json]:
    kind, deps, sent = child.agent.name or "", options.get("deps"), None
    if unknown := options.keys() - {*_FOR_A_CHILD}:
        raise TypeError(
            f"{kind!r} runs here as a child, as it was added to the harness, so it takes no `{min(unknown)}=`."
            " Set that on the agent, or add another agent that has it."
        )
    if not (prompt or options.get("message_history")):
        raise TypeError(f"{kind!r} needs a prompt or a `message_history`.")
    if deps is not None and not (deps is OWN_DEPS.get() and (child.deps or child.agent.deps_type in _NO_DEPS)):
        try:
            sent = typed.dump(deps, deps_type_of(child))
        except Exception as error:
            raise TypeError(
                f"The `deps=` of {kind!r} cannot be sent to a child run as JSON of its `deps_type`."
                " Leave them out, and give `harness.add` a factory."
            ) from error
    call = Call(frame, "agent", kind, (prompt, sent))
    if (records := frame.entry.journal.records).get(f"{call.id}.0") and f"{call.id}.0.opened" not in records:
        return call, await call.run(_never)  # it ran inline, before a deploy added it
    return call, await run_as_a_child(call, child, prompt, sent, options)


async def _never(begin: Callable[[], None]) -> Note:
    raise RuntimeError("The agent was added to the harness while this call was being tried again.")


_NO_DEPS = (type(None), object)


def deps_type_of(child: Definition) -> Any:
    return Any if child.agent.deps_type in _NO_DEPS else child.agent.deps_type


async def _inline(
    original: Callable[..., Awaitable[Any]],
    agent: AbstractAgent[Any, Any],
    prompt: Any,
    given: Json,
    begin: Callable[[], None],
) -> Note:
    begin()
    before = given.get("usage") or RunUsage()
    result = await original(agent, prompt, **given | {"usage": (usage := copy(before))})
    with unstorable():
        messages, used = result.all_messages(), counted(usage - before)
        record: Json = answer_in(result, agent) | {"messages": codec.dump(messages), "usage": used}
        record |= {"run_id": result.run_id, "new_message_index": len(messages) - len(result.new_messages())}
        declared = typed.union_of(output_types(agent, given.get("output_type")))
        typed.read_output(record["output"], record.get("output_type"), declared)
    return Note(record | {"conversation_id": result.conversation_id}, data={"usage": used})


def _result(record: Json, declared: Any, usage: RunUsage) -> AgentRunResult[Any]:
    shape = {name: record[name] for name in ("messages", "new_message_index", "run_id", "conversation_id")}
    output = typed.read_output(record["output"], record.get("output_type"), declared)
    return result_with(output, **shape, output_tool_name=record.get("output_tool"), usage=usage)


in_place_of_every_run(_run, when=FRAME.get)
