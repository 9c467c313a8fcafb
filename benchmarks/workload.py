"""A model that takes no time and calls one tool N times. The tool returns 1 KB of random hex."""

import asyncio
import os
import secrets

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart, UsageLimits
from pydantic_ai.models.function import FunctionModel

from outlast import Harness

NO_LIMITS = UsageLimits(request_limit=None)
on_model_call = []  # functions to call at each one


def wants_tool(prompt, messages):
    """The prompt is N. With DIE set, the process dies in the last model call."""
    for listener in on_model_call:
        listener()
    more = len(messages) // 2 < int(prompt)
    if not more and os.environ.get("DIE"):
        os._exit(0)
    return more


async def fetch(n: int) -> str:
    return secrets.token_hex(512)


async def respond(messages, info):
    turn, more = len(messages) // 2, wants_tool(messages[0].parts[0].content, messages)
    part = ToolCallPart("fetch", {"n": turn}, f"call_{turn}") if more else TextPart("done")
    return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))


def make_agent(tool=fetch, **options):
    return Agent(FunctionModel(respond), name="bench", tools=[tool], **options)


def make_talker():
    """It answers with 200 characters, and calls nothing."""

    async def talk(messages, info):
        return ModelResponse([TextPart(secrets.token_hex(100))], usage=RequestUsage(input_tokens=100, output_tokens=10))

    return Agent(FunctionModel(talk), name="bench")


def make_waiter(name="bench"):
    """It answers after a second."""

    async def wait(messages, info):
        await asyncio.sleep(1)
        return ModelResponse([TextPart("done")])

    return Agent(FunctionModel(wait), name=name)


def make_team():
    """The planner's prompt is how many children to start."""

    async def plan(messages, info):
        calls = [
            ToolCallPart("delegate", {"agent": "child", "task": str(n)})
            for n in range(int(messages[0].parts[0].content))
        ]
        return ModelResponse([TextPart("done")] if messages[1:] else calls)

    harness = Harness()
    harness.add(Agent(FunctionModel(plan), name="bench"), mandate={"peers": ["child"]}, parallel_children=8)
    harness.add(make_waiter("child"))
    return harness


async def double(number: int) -> int:
    return 2 * number
