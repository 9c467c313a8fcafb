"""Copied into a project folder. A run's input starts "TAG TOOL", and each call is journalled under its tag."""

import asyncio
import json
import os
import subprocess
import time
from pathlib import Path

from pydantic_ai import Agent, CallDeferred, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, Rules, current_call

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\rhidden"


def note(tag, what, **fields):
    with Path(f"{tag}.journal").open("a") as journal:
        journal.write(json.dumps({"what": what, "pid": os.getpid(), **fields}) + "\n")


def is_held(tag, what):
    return Path(f"{tag}.{what}.hold").exists()


async def respond(messages, info):
    tag, tool = messages[0].parts[0].content.split()[:2]
    turn = "ask" if len(messages) == 1 else "answer"
    note(tag, turn)
    while is_held(tag, turn):
        await asyncio.sleep(0.02)
    if turn == "answer":
        return ModelResponse([TextPart(messages[-1].parts[0].model_response_str())])
    if tool == "escapes":
        return ModelResponse([ToolCallPart("refund", {"tag": tag, "reason": ESCAPES})])
    return ModelResponse([ToolCallPart(tool, {"tag": tag})])


agent = Agent(FunctionModel(respond), name="support")


@agent.tool_plain
def work(tag: str) -> str:
    note(tag, "work", key=current_call().key)
    while is_held(tag, "work"):
        time.sleep(0.02)
    return f"worked on {tag}"


@agent.tool_plain
def defer(tag: str) -> str:
    raise CallDeferred


@agent.tool_plain
def spawn(tag: str) -> str:
    with subprocess.Popen(["sh", "-c", f"while [ -e {tag}.work.hold ]; do sleep 0.1; done"]):
        return work(tag)


@agent.tool_plain
def refund(tag: str, reason: str = "broken") -> str:
    note(tag, "refund")
    return f"refunded: {reason}"


@agent.tool_plain
def aws_variables(tag: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


harness = Harness(tool_timeout=float(os.environ.get("TOOL_TIMEOUT", 300)))
harness.add(agent, policy=Rules(write="allow", tools={"refund": "ask"}))
