"""Run one case under `agent.run` and under Outlast, and describe each run in comparable terms."""

import asyncio
import json
import re
from copy import deepcopy
from dataclasses import dataclass, field

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, UsageLimitExceeded
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, RunUsage
from pydantic_core import to_jsonable_python

from outlast import Harness

PROMPT = "hello"
_VARYING = {"timestamp", "request_timestamp", "duration", "run_id", "conversation_id", "enqueue_id", "record_id"}
_VARYING |= {"pydantic-ai-harness.compaction.summary.created_at"}


def call(tool, **arguments):
    return ToolCallPart(tool, arguments, tool_call_id="")


@dataclass
class World:
    """All that outlives a worker. A case is a function that builds a new agent in it."""

    requests: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    profile: dict = field(default_factory=dict)

    def did(self, *effect):
        self.effects.append(effect)
        return " ".join(map(str, effect))

    def model(self, *replies, **options):
        async def respond(messages, info):
            turn = len(self.requests)
            settings = {name: value for name, value in (info.model_settings or {}).items() if name != "max_retries"}
            self.requests.append(plain([messages, info.model_request_parameters, info.instructions, settings]))
            reply = deepcopy(replies[turn]) if turn < len(replies) else "done"
            parts = [TextPart(p) if isinstance(p, str) else p for p in (reply if isinstance(reply, list) else [reply])]
            for position, part in enumerate(parts):
                if isinstance(part, ToolCallPart):
                    part.tool_call_id = f"call_{turn}_{position}"
            return ModelResponse(
                parts, usage=RequestUsage(input_tokens=100 + turn, output_tokens=10), provider_name="scripted"
            )

        return FunctionModel(respond, **options)

    def agent(self, *replies, tools=(), profile=None, with_echo=True, **options):
        """It has the tool `echo`, besides those given."""

        async def echo(text: str = "") -> str:
            return self.did("echo", text)

        tools = [echo, *tools] if with_echo else tools
        return Agent(self.model(*replies, profile=profile), name="support", tools=tools, **options)


def plain(value):
    def without_varying(value):
        if isinstance(value, str):
            return re.sub(r"<(\w+):[0-9a-f]{6}>", r"<\1>", value)  # the id made up for a capability that has none
        if isinstance(value, dict):
            return {key: without_varying(item) for key, item in value.items() if key not in _VARYING}
        return [without_varying(item) for item in value] if isinstance(value, list) else value

    return without_varying(to_jsonable_python(value, bytes_mode="base64", fallback=lambda v: type(v).__name__))


def harness_of(case, world):
    harness = Harness()
    harness.add(case(world), **world.profile)
    return harness


def finish_cold(deployment, new_harness, run):
    """Every step gets new code and a new worker, and every approval is granted."""
    while True:
        while deployment.step():
            if deployment._worker:  # none is started for the workflow's messages
                deployment.redeploy(new_harness())
        run = deployment.client.get(run.run_id)
        if not run.approvals:
            return run
        for approval in run.approvals:
            deployment.client.approve(run.run_id, approval.signal)


def finish_warm(deployment, run):
    while (run := deployment.client.wait(run.run_id)).approvals:
        for approval in run.approvals:
            deployment.client.approve(run.run_id, approval.signal)
    return run


def under_agent_run(case):
    world, usage = World(), RunUsage()
    agent = case(world)
    approver = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    deps = world.profile.get("deps", lambda run: None)(None)
    running = agent.run(
        PROMPT, deps=deps, usage=usage, usage_limits=world.profile.get("usage_limits"), capabilities=[approver]
    )
    try:
        result = asyncio.run(running)
    except UsageLimitExceeded:
        return _described(world, usage, "usage_limit")
    except Exception as error:
        return _described(world, usage, f"{type(error).__name__}: {error}")
    return _described(world, usage, "completed", result.output, json.loads(result.all_messages_json()))


def under_outlast(case, deployment, *, cold):
    world = World()
    deployment.redeploy(harness_of(case, world))
    run = deployment.client.start("support", PROMPT)
    run = finish_cold(deployment, lambda: harness_of(case, world), run) if cold else finish_warm(deployment, run)
    if run.stop != "completed":
        return _described(world, run.usage, run.failure.message if run.failure else run.stop)
    return _described(world, run.usage, run.stop, run.output, deployment.client.messages(run.run_id))


def _described(world, usage, end, output=None, history=None):
    return {
        "end": end,
        "output": plain(output),
        "effects": world.effects,
        "usage": (usage.requests, usage.input_tokens, usage.output_tokens),
        "requests": world.requests,
        "history": plain(history),
    }


def differences(ours, theirs, path=""):
    """Where two descriptions differ. pytest's own diff of them runs to pages."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return [d for key in ours | theirs for d in differences(ours.get(key), theirs.get(key), f"{path}.{key}")]
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [d for i, pair in enumerate(zip(ours, theirs, strict=True)) for d in differences(*pair, f"{path}[{i}]")]
    return [] if ours == theirs else [f"{path}: {ours!r}\n    but agent.run gave: {theirs!r}"]
