"""Hand a round's recorded results back to Pydantic AI, as if it had just run the calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from pydantic_ai import CallToolsNode, ModelRequestNode, ModelRetry, ToolApproved, ToolReturn
from pydantic_ai._agent_graph import AgentNode
from pydantic_ai.messages import ModelRequest, ModelRequestPart, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from outlast.bridge.carry import Run
from outlast.bridge.messages import Json

Node: TypeAlias = AgentNode[Any, Any] | End[FinalResult[Any]]


@dataclass(frozen=True)
class RoundResults:
    parts: Sequence[Json] = ()
    effects: Sequence[Json] = ()
    output: Json | None = None  # {"value": ...} when a call ended the run


def is_output_call(run: Run, call: ToolCallPart) -> bool:
    tool = run.ctx.deps.tool_manager.get_tool_def(call.tool_name)
    return tool is not None and tool.kind == "output"


def unanswered(response: ModelResponse, parts: Sequence[ModelRequestPart]) -> list[ToolCallPart]:
    answered = {part.tool_call_id for part in parts if isinstance(part, ToolReturnPart)}
    return [call for call in response.tool_calls if call.tool_call_id not in answered]


async def settle(run: Run, response: ModelResponse, parts: list[ModelRequestPart]) -> Node:
    """Run the response's output calls, the only ones without a result in `parts`, and return what is next."""
    history = run.ctx.state.message_history
    before = len(history)
    recorded = {part.tool_call_id: part for part in parts if isinstance(part, ToolReturnPart)}
    retried = {id for id, part in recorded.items() if part.outcome == "retried"}
    node = await run_output_calls(run, response, retried=retried)

    requests = [*history[before:], *([node.request] if isinstance(node, ModelRequestNode) else [])]
    results = requests[0]
    assert isinstance(results, ModelRequest)
    results.parts = [
        *(recorded.get(p.tool_call_id, p) if isinstance(p, ToolReturnPart) else p for p in results.parts),
        *(part for part in parts if not isinstance(part, ToolReturnPart)),
    ]
    return node


async def run_output_calls(run: Run, response: ModelResponse, retried: set[str]) -> Node:
    """Every other call gets a stand-in result, so no tool runs here. A retry stays one: it beats an output."""

    def result(call: ToolCallPart) -> Any:
        if is_output_call(run, call):
            return ToolApproved()
        return ModelRetry("") if call.tool_call_id in retried else ToolReturn(None)

    results = {call.tool_call_id: result(call) for call in response.tool_calls}
    limits = run.ctx.deps.usage_limits
    run.ctx.deps.usage_limits = replace(limits, tool_calls_limit=None)  # it would count the stand-ins
    try:
        return await run.next(CallToolsNode(response, tool_call_results=results))
    finally:
        run.ctx.deps.usage_limits = limits
