"""A web server whose chat runs on a deployment, for AG-UI's client and for the `ai` package. Its model is scripted.

outlast dev web_chat:harness   # from this folder; export what it prints, then:
uvicorn web_chat:app           # it needs fastapi, uvicorn and pydantic-ai-slim[ag-ui]
"""

import json
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Request
from pydantic_ai import Agent, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from outlast import AsyncClient, Harness, RemoteAgent, Rules


async def script(messages, info):
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart) and last.tool_name == "lookup":
        yield "It was never delivered, so I will refund it."
        yield {1: DeltaToolCall("refund", json.dumps({"order": "A-1042", "amount": 40}))}
    elif isinstance(last, ToolReturnPart):
        yield f"That is settled: {last.content}"
    elif "refund" in str(last.content).lower():
        yield {0: DeltaToolCall("lookup", json.dumps({"order": "A-1042"}))}
    else:
        yield "I can help with a refund."


support = Agent(FunctionModel(stream_function=script), name="support")


@support.tool_plain(metadata={"effect": "read_only"})
def lookup(order: str) -> str:
    return f"{order} is lost."


@support.tool_plain
def refund(order: str, amount: int) -> str:
    return f"Refunded ${amount} for {order}."


harness = Harness()
harness.add(support, policy=Rules(write="ask"))

app = FastAPI()
remote = RemoteAgent(support, AsyncClient(), may_decide=["refund"])


def signed_in_user(x_user: Annotated[str, Header()]) -> str:
    """It believes a header. Put your own sign-in here."""
    return x_user


@app.post("/ag-ui")
async def ag_ui(request: Request, user: Annotated[str, Depends(signed_in_user)]):
    return await AGUIAdapter.dispatch_request(request, agent=remote, user_id=user)


@app.post("/ai")
async def ai(request: Request, user: Annotated[str, Depends(signed_in_user)]):
    return await VercelAIAdapter.dispatch_request(request, agent=remote, user_id=user, sdk_version=7)
