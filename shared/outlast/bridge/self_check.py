"""Run a scripted agent under `agent.run` and in steps, with a new agent for each and only JSON between, and compare."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from pydantic_ai import (
    Agent,
    ModelMessage,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    RunUsage,
    ToolApproved,
    ToolCallPart,
    ToolDefinition,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlast import bridge
from outlast.bridge import messages as codec
from outlast.bridge.messages import Json
from outlast.bridge.model_step import ModelStep
from outlast.bridge.opening import Opening
from outlast.bridge.requests import RequestGate
from outlast.bridge.settling import RoundResults
from outlast.bridge.tool_step import Awaits, run_tool_step
from outlast.typed import jsonable

_Script = list[list[tuple[str, Json]]]
_SCRIPTS: dict[str, _Script] = {
    "a run with retries and an approval": [
        [("note", {"text": "one"}), ("note", {"text": "two"}), ("flaky", {})],
        [("flaky", {}), ("note", {"wrong": 1})],
        [("guarded", {})],
        [("final_result", {"response": 0})],
        [("note", {"text": "three"}), ("final_result", {"response": 1})],
    ],
    "a run that spends a tool's retries": [[("note", {})], [("note", {})], [("final_result", {"response": 1})]],
}
_TIMES = {"timestamp", "request_timestamp", "duration"}  # which two runs may happen to share
_PROMPT, _ID, _SECONDS = "Go.", "self-check", 60


class Mismatch(Exception):
    pass


@dataclass
class _World:
    """What outlives a step."""

    script: _Script
    requests: list[Any] = field(default_factory=list)
    effects: list[Any] = field(default_factory=list)

    async def respond(self, messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        turn = len(self.requests)
        self.requests.append(jsonable([codec.dump(messages), info.function_tools, info.output_tools]))
        calls = [ToolCallPart(*call, tool_call_id=f"{turn}_{at}") for at, call in enumerate(self.script[turn])]
        return ModelResponse(calls, usage=RequestUsage(input_tokens=100 + turn, output_tokens=10))

    def agent(self) -> Agent[Any, int]:
        agent = Agent(FunctionModel(self.respond), name=_ID, output_type=int, instructions="Be brief.")
        agent.instrument = False

        @agent.tool(sequential=True)
        async def note(ctx: RunContext[Any], text: str) -> Json:
            self.effects.append([text, ctx.run_step, ctx.retry, ctx.usage.requests])
            if text == "one":
                ctx.enqueue("And another thing.")
            return {"noted": text}

        @agent.tool(sequential=True)
        async def flaky(ctx: RunContext[Any]) -> str:
            self.effects.append(["flaky", ctx.retry])
            if not ctx.retry:
                raise ModelRetry("Again.")
            return "ok"

        @agent.tool(requires_approval=True)
        async def guarded(ctx: RunContext[Any]) -> None:
            self.effects.append(["guarded", ctx.tool_call_approved])

        @agent.output_validator
        async def positive(ctx: RunContext[Any], output: int) -> int:
            if not output:
                raise ModelRetry("More.")
            return output + ctx.retry

        return agent


class _AllowAll:
    def only_reads(self, tool: ToolDefinition) -> bool:
        return False

    def admit(self, tool: ToolDefinition | None) -> None:
        pass

    async def needs_approval(self, tool: ToolDefinition, arguments: Json, *, nested: bool) -> bool:
        return False


async def _plain(world: _World) -> Json:
    approver = HandleDeferredToolCalls[Any](lambda ctx, requests: requests.build_results(approve_all=True))
    result = await world.agent().run(_PROMPT, run_id=_ID, conversation_id=_ID, capabilities=[approver])
    return _ended(result.output, codec.dump(result.all_messages()), result.usage)


async def _stepped(world: _World) -> Json:
    def opening() -> Opening:
        return Opening(world.agent(), _PROMPT, _ID, _ID)

    history: list[Json] = []
    carry, results = None, RoundResults()
    while True:
        step = ModelStep(RequestGate(), history, carry, results)
        turn = await step.run(opening())
        history, carry = json.loads(json.dumps([history[: turn.keep] + turn.messages, turn.carry]))
        if turn.output:
            return _ended(turn.output["output"], history, step.usage)
        parts, effects = [], []
        for call in turn.calls:
            for approval in (None, ToolApproved()):
                result = await run_tool_step(opening(), codec.load(history), carry, call.id, _AllowAll(), approval)
                if not isinstance(result, Awaits):
                    parts += codec.dump_parts(result.parts)
                    effects.append(result.effects.dump())
                    break
        results = RoundResults(*json.loads(json.dumps([parts, effects])))


def _ended(output: object, history: list[Json], usage: RunUsage) -> Json:
    return {"output": output, "history": history, "usage": [usage.requests, usage.tool_calls, usage.total_tokens]}


async def _described(run: Callable[[_World], Any], script: _Script) -> Json:
    world = _World(script)
    try:
        end = await asyncio.wait_for(run(world), _SECONDS)
    except UnexpectedModelBehavior as error:
        end = {"error": str(error)}
    return {"effects": world.effects, "requests": world.requests, **end}


def _compare(ours: Any, theirs: Any, again: Any, where: str) -> None:
    """What differs between two plain runs is not compared, such as an id that a later minor makes up."""
    if all(isinstance(each, dict) for each in (ours, theirs, again)):
        for key in ours | theirs:
            if key not in _TIMES:
                _compare(ours.get(key), theirs.get(key), again.get(key), f"{where}.{key}")
    elif all(isinstance(each, list) and len(each) == len(theirs) for each in (theirs, ours, again)):
        for index, item in enumerate(ours):
            _compare(item, theirs[index], again[index], f"{where}[{index}]")
    elif ours != theirs and (theirs == again or isinstance(theirs, dict | list)):
        raise Mismatch(f"{where} is {ours!r:.60} in steps, but {theirs!r:.60} under `agent.run`.")


async def _compare_all() -> None:
    for name, script in _SCRIPTS.items():
        ours, theirs, again = [await _described(run, script) for run in (_stepped, _plain, _plain)]
        _compare(ours, theirs, again, f"in {name}, run")


def compare_with_agent_run() -> None:
    for module in iter_modules(bridge.__path__):  # each private name that we use must still be there
        import_module(f"{bridge.__name__}.{module.name}")
    with ThreadPoolExecutor(1) as thread:  # the caller may have an event loop of its own
        thread.submit(asyncio.run, _compare_all()).result()
