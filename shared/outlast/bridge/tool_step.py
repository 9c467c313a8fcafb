"""One tool call, through the agent's own validation, hooks and toolsets."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pydantic_ai import (
    ApprovalRequired,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    RunContext,
    RunUsage,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    ToolReturn,
)
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_graph import End

from outlast.bridge import submissions
from outlast.bridge.arguments import as_validated
from outlast.bridge.carry import Carry, Effects, Run
from outlast.bridge.errors import describe, retry_after
from outlast.bridge.harness_capabilities import answers_its_own_calls
from outlast.bridge.mcp_errors import failure_behind
from outlast.bridge.messages import Json
from outlast.bridge.opening import Gate, Opening
from outlast.bridge.versions import OUTCOME_OF_AN_UNKNOWN_TOOL, tool_out_of_retries
from outlast.redaction import without_credentials
from outlast.typed import jsonable


class Denied(ToolFailed):
    """The call must not run. The model is told why."""


class NotBegun(Exception):
    """Its cause came before the tool's body, or before a read-only call reached its server. Nothing has been done."""


class Checks(Protocol):
    def only_reads(self, tool: ToolDefinition) -> bool: ...

    def admit(self, tool: ToolDefinition | None) -> None:
        """Raise `ToolFailed` if this is no longer the tool that the model called."""

    async def needs_approval(self, tool: ToolDefinition, arguments: Json, *, nested: bool) -> bool:
        """Asked just before any tool body runs, nested calls included. May raise `Denied`."""


@dataclass(frozen=True)
class ToolResult:
    parts: list[ModelRequestPart]  # the return comes first
    effects: Effects = field(default_factory=Effects)
    output: Json | None = None
    raised: Exception | None = None  # which the return describes


@dataclass(frozen=True)
class Awaits:
    """A person's approval, or else a client's result."""

    tool: ToolDefinition
    arguments: Json
    approval: bool
    metadata: Json | None  # that the tool raised with


@dataclass(kw_only=True)
class _ToolGate(Gate):
    checks: Checks
    call: ToolCallPart
    approved: bool
    denied: bool = False
    began: bool = False
    arguments: Json | None = None
    awaits: Awaits | None = None

    def can_begin_again(self, error: Exception) -> bool:
        """Otherwise it is the call's result. A person's approval is not thrown away on a hook's bug either."""
        is_for_the_model = isinstance(error, ToolFailed) or tool_out_of_retries(error) is not None
        return not self.began and (retry_after(error) is not None or (self.approved and not is_for_the_model))

    def _is_nested(self, call: ToolCallPart) -> bool:
        return (call.tool_call_id, call.tool_name) != (self.call.tool_call_id, self.call.tool_name)

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Json
    ) -> Json:
        if not self._is_nested(call):
            self.arguments = as_validated(call, args, tool_def)
        return args

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Json
    ) -> Json:
        nested = self._is_nested(call)
        arguments = as_validated(call, args, tool_def)
        try:
            ask = await self.checks.needs_approval(tool_def, arguments, nested=nested)
        except Denied:
            self.denied = not nested
            raise
        if ask and (nested or not self.approved):
            raise ApprovalRequired
        self.began = True
        return args

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Json, handler: Any
    ) -> Any:
        try:
            return await handler(args)
        except Exception as error:
            if self._is_nested(call) or not ((cause := failure_behind(error)) and self.checks.only_reads(tool_def)):
                raise
        self.began = retry_after(cause) is None
        raise cause

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        results = DeferredToolResults()
        for call in requests.approvals:
            results.approvals[call.tool_call_id] = ToolDenied(await self._hold(ctx, call, requests, approval=True))
        for call in requests.calls:
            tool = ctx.tool_manager and ctx.tool_manager.get_tool_def(call.tool_name)
            if tool and answers_its_own_calls(ctx.capabilities.get(tool.capability_id or "")):
                continue
            results.calls[call.tool_call_id] = ToolFailed(await self._hold(ctx, call, requests, approval=False))
        return results

    async def _hold(
        self, ctx: RunContext[Any], call: ToolCallPart, requests: DeferredToolRequests, *, approval: bool
    ) -> str:
        """Note what the call awaits, or say why it cannot."""
        tool = ctx.tool_manager and ctx.tool_manager.get_tool_def(call.tool_name)
        if self._is_nested(call) or not tool:
            needs = "a person's approval" if approval else "a client's result"
            return f"`{call.tool_name}` needs {needs}, so it must be called directly."
        if approval and self.approved:
            return "The call was approved, but the tool asked for approval again."
        if not (approval or self.toolbox.may_defer(call.tool_name)):
            return "This agent cannot run deferred tool calls."
        arguments = self.arguments or call.args_as_dict()
        if tool.kind == "external":  # it has no body here, so nothing has checked it yet
            try:
                approval = await self.checks.needs_approval(tool, arguments, nested=False) and not self.approved
            except Denied as denial:
                self.denied = True
                return denial.message
        self.awaits = Awaits(
            tool, arguments, approval, jsonable(requests.metadata.get(call.tool_call_id), fallback=str)
        )
        return ""


async def run_tool_step(
    opening: Opening,
    history: list[ModelMessage],
    carry: Json,
    call_id: str,
    checks: Checks,
    approval: ToolApproved | None = None,
    answer: Json | None = None,  # a client's: {"result": ...} or {"error": ...}
) -> ToolResult | Awaits:
    """A tool's error becomes its result, but spent retries end the run, as in `agent.run`."""
    response = history[-1]
    assert isinstance(response, ModelResponse)
    call = next(call for call in response.tool_calls if call.tool_call_id == call_id)
    gate = _ToolGate(checks=checks, call=call, approved=approval is not None)
    result: ToolResult | Awaits | None = None
    try:
        async with opening.open(gate, RunUsage()) as run:
            await Carry.load(carry).during_the_round().restore(run, history, with_tools=True)
            result = await _execute(run, gate, response, approval, answer)
    except Exception as error:
        if tool_out_of_retries(error) is not None:
            raise
        if result is None and not gate.began:
            raise NotBegun from error
        # With a result only the clean-up failed, and the model must still learn what ran.
        result = result or ToolResult([_failure(call, error)], raised=error)
    if result is None:  # `on_run_error` recovered from spent retries
        assert run.result
        spent = _failure(call, ToolFailed("The tool's retries are spent."))
        return ToolResult([spent], output={"value": jsonable(run.result.output)})
    return result


async def _execute(
    run: Run, gate: _ToolGate, response: ModelResponse, approval: ToolApproved | None, answer: Json | None
) -> ToolResult | Awaits:
    call, state = gate.call, run.ctx.state
    tool = run.ctx.deps.tool_manager.get_tool_def(call.tool_name)
    usage_before, length = copy(state.usage), len(state.message_history)
    state.pending_messages.clear()  # they stay in the carry; only what this call enqueues is its effect
    # Not a copy of the response with one call: Pydantic AI finds a provider's response in history by identity.
    others = tuple((other.tool_name, other.tool_call_id) for other in response.tool_calls if other is not call)
    given: Any = approval
    if answer:
        given = ToolFailed(answer["error"]) if "error" in answer else ToolReturn(answer["result"])
    elif approval and tool and tool.kind == "external":  # Pydantic AI would try to run it
        given, call.args = None, call.args if approval.override_args is None else approval.override_args
    run.ctx.deps.end_strategy = "graceful"  # "early" would try the response's text as the output again
    output = raised = None
    try:
        if not answer:  # what the client has done stands, whatever a deploy has made of the tool
            gate.checks.admit(tool)
        node = await run.next(
            CallToolsNode(response, {call.tool_call_id: given} if given else None, _answered_calls=others)
        )
    except Exception as error:
        spent = tool_out_of_retries(error)
        if gate.can_begin_again(error) or (tool and spent == tool.name):
            raise
        unknown = tool is None and spent is not None and error.__cause__
        failure = _failure(call, ToolFailed(str(unknown)) if unknown else error)
        parts: list[ModelRequestPart] = [replace(failure, outcome=OUTCOME_OF_AN_UNKNOWN_TOOL) if unknown else failure]
        raised = None if unknown or isinstance(error, ToolFailed) else error
    else:
        if gate.awaits:
            return gate.awaits
        requests = [*state.message_history[length:], *([node.request] if isinstance(node, ModelRequestNode) else [])]
        parts = [part for request in requests if request.kind == "request" for part in request.parts]
        if isinstance(node, End):
            output = submissions.dump(node.data.output, call.tool_call_id)
            # The run ends in the next model step, once the whole round is in, so `after_run` fires there.
            run._graph_run.override_next([run._node_to_task(ModelRequestNode(ModelRequest([])))])
        if not parts:  # a node hook swallowed the result
            parts = [ToolReturnPart(call.tool_name, None, call.tool_call_id)]
    if isinstance(first := parts[0], ToolReturnPart):
        # A nested call's failure, if the tool lets it through, comes under the nested call's name.
        first.tool_name, first.tool_call_id = call.tool_name, call.tool_call_id
        if first.outcome != "success" and isinstance(first.content, str):  # such as a `ModelRetry` that quotes an error
            first.content = without_credentials(first.content)
        if gate.denied:
            first.outcome = "denied"
        if isinstance(first.content, set | frozenset | tuple):
            # It would come back from JSON as a list, which some providers send as one block per item.
            with suppress(ValueError):  # what cannot be JSON is refused when it is stored
                first.content = first.model_response_str(wrap_if_error=False)
    return ToolResult(parts, Effects.of(run, since=usage_before), output, raised)


def _failure(call: ToolCallPart, error: Exception) -> ToolReturnPart:
    text = error.message if isinstance(error, ToolFailed) else describe(error)
    return ToolReturnPart(call.tool_name, text, call.tool_call_id, outcome="failed")
