"""Hand a round's recorded results back to Pydantic AI, as if it had just run the calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from pydantic_ai import CallToolsNode, ModelRequestNode, ModelRetry, ToolApproved, ToolReturn
from pydantic_ai._agent_graph import AgentNode
from pydantic_ai._tool_status import RETRY_WINS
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
    output: Json | None = None  # {"value": ...} when a call ended the run, with its "call_id" if it submitted that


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
    node = await run_output_calls(run, response, recorded)

    requests = [*history[before:], *([node.request] if isinstance(node, ModelRequestNode) else [])]
    results = requests[0]
    assert isinstance(results, ModelRequest)

    def real(part: ModelRequestPart) -> ModelRequestPart:
        if not isinstance(part, ToolReturnPart) or part.tool_call_id not in recorded:
            return part
        result = recorded.pop(part.tool_call_id)
        return part if part.content == RETRY_WINS else result  # a submission that lost to a retry

    settled = [real(part) for part in results.parts]
    results.parts = [
        *recorded.values(),  # output calls that were refused before the round
        *settled,
        *(part for part in parts if not isinstance(part, ToolReturnPart)),
    ]
    return node


async def run_output_calls(run: Run, response: ModelResponse, recorded: Mapping[str, ToolReturnPart]) -> Node:
    """Every other call gets a stand-in result, so no tool runs here. A retry stays one: it beats an output."""

    def result(call: ToolCallPart) -> Any:
        part = recorded.get(call.tool_call_id)
        if is_output_call(run, call):
            return "skip" if part else ToolApproved()
        return ModelRetry("") if part and part.outcome == "retried" else ToolReturn(None)

    results = {call.tool_call_id: result(call) for call in response.tool_calls}
    limits = run.ctx.deps.usage_limits
    run.ctx.deps.usage_limits = replace(limits, tool_calls_limit=None)  # it would count the stand-ins
    try:
        return await run.next(CallToolsNode(response, tool_call_results=results))
    finally:
        run.ctx.deps.usage_limits = limits
