"""The demo's support agent. It notes each model call and refund in a file, where a kill cannot lose them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, RunContext, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlast import Harness, Rules, current_call

ORDERS = {"A-1042": {"item": "ceramic teapot", "paid": 40, "status": "arrived broken"}}


def note(line: str) -> None:
    with Path(os.environ["OUTLAST_DEMO_JOURNAL"]).open("a") as journal:
        print(line, file=journal)


def script(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    result = messages[-1].parts[-1]
    if not isinstance(result, ToolReturnPart):
        return ModelResponse([ToolCallPart("lookup", {"order": "A-1042"})])
    if result.tool_name == "lookup":
        amount = result.model_response_object()["paid"]
        return ModelResponse([ToolCallPart("refund", {"order": "A-1042", "amount": amount})])
    return ModelResponse([TextPart(f"Sorry about the teapot. {result.model_response_str()}")])


def refuse(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    note("refused")
    raise ModelHTTPError(503, "provider")


async def before_request(ctx: RunContext[Any], request_context: ModelRequestContext) -> ModelRequestContext:
    """No real provider goes down when asked to, so a stand-in takes its requests while this file exists."""
    if Path(os.environ["OUTLAST_DEMO_OUTAGE"]).exists():
        return replace(request_context, model=FunctionModel(refuse, model_name="down"))
    note("model")
    return request_context


support = Agent(
    os.environ.get("OUTLAST_DEMO_MODEL") or FunctionModel(script, model_name="scripted"),
    name="support",
    instructions="Help with orders. Look an order up first. If it arrived broken, refund it in full without asking.",
    capabilities=[Hooks(before_model_request=before_request)],
)


@support.tool_plain(metadata={"effect": "read_only"})
def lookup(order: str) -> dict[str, Any]:
    """Look up an order by its number."""
    note("lookup")
    return ORDERS.get(order, {"error": "no such order"})


@support.tool_plain
def refund(order: str, amount: int) -> str:
    """Refund an order, in whole dollars."""
    note("refund")
    return f"Refunded ${amount} for order {order} (reference {current_call().key[:8]})."


harness = Harness()
harness.add(support, policy=Rules(write="ask"))
