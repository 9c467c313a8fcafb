"""The agent that the deploy test ships. The test edits RELEASE between its two deploys."""

import os

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from trip import harness

from outlast import Rules

RELEASE = 1
MODEL_KEY = os.environ["MODEL_KEY"]  # as a provider reads its key: at import


def script(messages, info):
    prompt, turn = messages[0].parts[0].content, len(messages) // 2
    if "A-1042" in prompt:
        raise ValueError("no such order")
    if prompt == "count" and turn < 10:
        return ModelResponse([ToolCallPart("lookup", {"n": turn})])
    if prompt != "count" and turn == 0:
        return ModelResponse([ToolCallPart("refund", {"amount": 40})])
    tools = "+".join(tool.name for tool in info.function_tools)
    return ModelResponse([TextPart(f"{info.instructions} {tools}: {messages[-1].parts[0].content}")])


support = Agent(FunctionModel(script), name="support", instructions=f"Release {RELEASE}")


@support.tool_plain(metadata={"effect": "read_only"})
def lookup(n: int) -> int:
    return n


def refund(amount: int) -> str:
    return f"refunded {amount} {os.environ['CURRENCY']} with {MODEL_KEY}"


support.tool_plain(name="refund" if RELEASE == 1 else "credit")(refund)
harness.add(support, policy=Rules(write="ask"), max_steps=10)
harness.add(Agent(FunctionModel(script), name=f"release-{RELEASE}"))
