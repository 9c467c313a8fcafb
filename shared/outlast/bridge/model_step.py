"""One model request: settle the last round, send the request, and see what the response asks for."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import CallToolsNode, ModelRequestNode, RunUsage, ToolDefinition, UsageLimitExceeded
from pydantic_ai._agent_graph import SetFinalResult
from pydantic_ai._output import OutputSubmission
from pydantic_ai.exceptions import ContentFilterError, ModelConnectionError
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from outlast.bridge import messages as codec
from outlast.bridge import submissions
from outlast.bridge.arguments import as_validated, make_storable
from outlast.bridge.carry import Carry, Effects, Run
from outlast.bridge.cut_streams import DOUBTS_STREAMS
from outlast.bridge.errors import retry_after
from outlast.bridge.importing import unanswered_in
from outlast.bridge.integrity import finished_parts
from outlast.bridge.messages import Json
from outlast.bridge.opening import Opening
from outlast.bridge.requests import IN_MODEL_STEP, Halt, RequestGate
from outlast.bridge.settling import Node, RoundResults, is_output_call, run_output_calls, settle, unanswered
from outlast.bridge.warm import differing


@dataclass(frozen=True)
class RequestedCall:
    id: str
    name: str
    sent: object  # the arguments as the model wrote them
    tool: ToolDefinition | None  # None when the agent has no such tool
    arguments: Json | None  # None when they do not fit the tool's schema


@dataclass
class Turn:
    """The transcript is now its first `keep` messages and then `messages`."""

    keep: int = 0
    messages: list[Json] = field(default_factory=list)
    carry: Json = field(default_factory=dict)
    calls: list[RequestedCall] = field(default_factory=list)
    output: Json | None = None  # {"output": ...} and its type, once the run has one
    capped: bool = False  # the response was cut off at the output cap
    over_usage_limit: bool = False
    steers: int = 0  # how many of them its request carried


@dataclass
class ModelStep:
    gate: RequestGate
    transcript: Sequence[Json] = ()
    carry: Json | None = None  # None in the first step
    results: RoundResults = field(default_factory=RoundResults)
    steers: Sequence[Json] = ()  # parts to add to the request
    on_open: Callable[[], None] = lambda: None  # from then on the agent's own code may act, as an output function does
    will_retry: Callable[[], bool] = bool  # asked after a failure that passes
    failed_usage: RunUsage = field(default_factory=RunUsage)  # of earlier attempts at this turn
    continuation: str | None = None  # with it, a response that breaks off is kept, and this follows it
    cannot_answer: Callable[[], bool] = bool  # whether the response is one that cannot be the run's answer
    doubts_streams: bool = True
    may_repeat: Callable[[ToolDefinition], bool] | None = None  # a call that a caller's history left unanswered
    broken_off: Turn | None = None
    usage: RunUsage = field(default_factory=RunUsage)  # the run's, so far
    _usage_before: RunUsage | None = None

    @property
    def spent(self) -> RunUsage:
        """What this step used, even if it failed."""
        return RunUsage() if self._usage_before is None else self.usage - self._usage_before

    async def run(self, opening: Opening) -> Turn:
        IN_MODEL_STEP.set(True)  # for the task that runs this step, and no other
        DOUBTS_STREAMS.set(self.doubts_streams)
        turn, output = Turn(), None
        # Errors that do not end the run are kept from the agent's `on_run_error`.
        passing: Exception | None = None
        async with opening.open(self.gate, self.usage, anew=self.carry is None) as run:
            self.on_open()
            try:
                output = await self._advance(opening, run, turn)
            except UsageLimitExceeded:
                turn.over_usage_limit = True
            except Exception as error:
                transient = retry_after(error) is not None
                if transient and self.continuation:
                    self._keep_broken_response(run, turn, self.continuation)
                if not ((transient and self.will_retry()) or isinstance(error, Halt)):
                    raise
                passing = error
        if passing:
            raise passing
        if run.result:  # only now: `after_run` may change the output, and `on_run_error` may supply one
            if not (output and output.data.output is run.result.output):
                submissions.check(run.result.output, opening.agent)
            turn.output = submissions.answer_in(run.result, opening.agent)
            # A steer may yet come, and the run go on with a request that holds only that.
            turn.carry = replace(Carry.of(run, copy(self.usage)), next_request=ModelRequest([])).dump()
        return self._with_messages(turn, run.all_messages(), is_last_look=True)

    def _keep_broken_response(self, run: Run, turn: Turn, continuation: str) -> None:
        *earlier, last = run.all_messages() or [ModelRequest([])]
        if isinstance(last, ModelResponse) and last.state == "interrupted" and (parts := finished_parts(last)):
            carry = replace(Carry.of(run, copy(self.usage)), next_request=ModelRequest([UserPromptPart(continuation)]))
            turn = replace(turn, carry=carry.dump())
            self.broken_off = self._with_messages(turn, [*earlier, replace(last, parts=parts)])

    def _with_messages(self, turn: Turn, messages: Sequence[ModelMessage], *, is_last_look: bool = False) -> Turn:
        now = self.gate.warm.dump(messages, is_last_look=is_last_look)
        changed = (index for index in differing(self.transcript, now) if self.transcript[index] != now[index])
        turn.keep = next(changed, min(len(self.transcript), len(now)))
        turn.messages = now[turn.keep :]
        return turn

    async def _advance(self, opening: Opening, run: Run, turn: Turn) -> End[FinalResult[Any]] | None:
        if self.carry is None:
            await self._begin(opening, run)
            if self.may_repeat and (ids := unanswered_in(opening.history)) and await self._recover(run, turn, ids):
                return None
            first = run.next_node
            assert not isinstance(first, End)
            node = await run.next(first)
        else:
            node = await self._resume(opening, run, Carry.load(self.carry))
        usage_before_request = copy(self.usage)
        if isinstance(node, ModelRequestNode):
            if self.steers:
                node.request.parts = [*node.request.parts, *codec.load_parts(self.steers)]
                turn.steers = len(self.steers)
            node = await run.next(node)
        output_parts = []
        if isinstance(node, CallToolsNode):
            response = node.model_response
            _refuse_if_unfinished(response)
            for call in response.tool_calls:
                make_storable(call)
            if response.finish_reason == "length":
                turn.capped = True
                return None
            _give_calls_their_own_ids(response)
            calls = [call for call in response.tool_calls if not is_output_call(run, call)]
            if self.cannot_answer():
                if not (calls := response.tool_calls):
                    node = ModelRequestNode(ModelRequest([]))
            elif not calls:
                node = await run.next(node)
            elif run.ctx.deps.end_strategy == "early" and len(calls) < len(response.parts):
                # A valid output means that no tool is dispatched.
                ids, length = {call.tool_call_id for call in calls}, len(run.all_messages())
                after = await run_output_calls(run, response, recorded={})
                if isinstance(after, ModelRequestNode) and len(run.all_messages()) == length:
                    parts = after.request.parts
                    output_parts = [p for p in parts if not (isinstance(p, ToolReturnPart) and p.tool_call_id in ids)]
                else:
                    node, calls = after, []
            turn.calls = self._dispatch(run, calls)
        if isinstance(node, SetFinalResult):
            node = await run.next(node)
        if isinstance(node, End):
            return node
        carry = Carry.of(run, usage_before_request)
        carry.next_request = node.request if isinstance(node, ModelRequestNode) else None
        carry.output_parts = output_parts
        turn.carry = carry.dump()
        return None

    async def _begin(self, opening: Opening, run: Run) -> None:
        self.usage.incr(self.failed_usage)
        self._usage_before = copy(self.usage)
        if history := run.all_messages():
            # An imported history has lost its system prompt, and Pydantic AI adds one only to an empty history.
            prompt, deps = run.ctx.deps.prompt, run.ctx.deps.user_deps
            parts = await opening.agent.system_prompt_parts(deps=deps, message_history=history, prompt=prompt)
            if isinstance(history[0], ModelRequest):
                history[0] = replace(history[0], parts=[*parts, *history[0].parts])
            elif parts:
                history.insert(0, ModelRequest(parts))

    async def _recover(self, run: Run, turn: Turn, ids: set[str]) -> bool:
        """Make a round of those calls that may be repeated, if there are any. The rest keep their stand-in results."""
        assert self.may_repeat
        history, prompt = [*run.all_messages()], run.ctx.deps.prompt
        at, response = [each for each in enumerate(history) if isinstance(each[1], ModelResponse)][-1]
        assert isinstance(response, ModelResponse)
        before = run.ctx.deps.tool_manager
        await Carry().restore(run, history[: at + 1], with_tools=True)
        tools = {
            call.tool_call_id: run.ctx.deps.tool_manager.get_tool_def(call.tool_name) for call in response.tool_calls
        }
        again = {id for id in ids if (tool := tools.get(id)) and tool.kind != "output" and self.may_repeat(tool)}
        if not again:
            run.ctx.state.message_history[:], run.ctx.deps.tool_manager = history, before
            return False
        turn.calls = self._dispatch(run, [call for call in response.tool_calls if call.tool_call_id in again])
        later: list[Any] = [part for message in history[at + 1 :] for part in message.parts]
        kept = [part for part in later if getattr(part, "tool_call_id", None) not in again]
        carry = replace(
            Carry.of(run, copy(self.usage)), output_parts=kept + ([UserPromptPart(prompt)] if prompt else [])
        )
        turn.carry = carry.dump()
        return True

    async def _resume(self, opening: Opening, run: Run, carry: Carry) -> Node:
        history = self.gate.warm.load(self.transcript)
        response = history[-1]
        said = [part for part in carry.output_parts if isinstance(part, UserPromptPart)]  # no result may come after
        parts = [*(p for p in carry.output_parts if p not in said), *codec.load_parts(self.results.parts), *said]
        output = self.results.output
        must_settle = bool(output) or (isinstance(response, ModelResponse) and bool(unanswered(response, parts)))
        await carry.restore(run, history, with_tools=must_settle and not carry.next_request)
        for effects in self.results.effects:
            Effects.load(effects).apply(run)
        self.usage.incr(self.failed_usage)
        self._usage_before = copy(self.usage)
        if carry.next_request:
            return ModelRequestNode(carry.next_request)
        assert isinstance(response, ModelResponse)
        if output and "call_id" in output:
            # Pydantic AI weighs it against the round's retries and output calls.
            submitted = OutputSubmission("accepted", submissions.load(output, opening.agent))
            run.ctx.deps.output_submissions[output["call_id"]] = submitted
        elif output:  # from `on_run_error`
            state = run.ctx.state
            parts += [_skipped(call) for call in unanswered(response, parts)]
            state.message_history.append(
                ModelRequest(parts, run_id=state.run_id, conversation_id=state.conversation_id)
            )
            return SetFinalResult(FinalResult(output["value"]))
        return await settle(run, response, parts) if must_settle else ModelRequestNode(ModelRequest(parts))

    def _dispatch(self, run: Run, calls: list[ToolCallPart]) -> list[RequestedCall]:
        if calls:
            projected = copy(self.usage)
            projected.tool_calls += len(calls)
            run.ctx.deps.usage_limits.check_before_tool_call(projected)
        return [_describe(run, call) for call in calls]


def _refuse_if_unfinished(response: ModelResponse) -> None:
    """Pydantic AI would take its text for the answer. One with none, it deals with itself."""
    if response.finish_reason == "content_filter" and response.parts:
        raise ContentFilterError("The provider's content filter blocked the reply.")
    if response.finish_reason == "error" and response.text and not response.tool_calls:
        raise ModelConnectionError(response.model_name or "", "the reply ended in an error", phase="read")


def _skipped(call: ToolCallPart) -> ToolReturnPart:
    return ToolReturnPart(call.tool_name, "Not run: the run ended first.", call.tool_call_id, outcome="skipped")


def _give_calls_their_own_ids(response: ModelResponse) -> None:
    taken = {call.tool_call_id for call in response.tool_calls}
    seen = {""}
    for position, call in enumerate(response.tool_calls):
        if call.tool_call_id in seen:
            while call.tool_call_id in taken:
                call.tool_call_id += f"_{position}"
            taken.add(call.tool_call_id)
        seen.add(call.tool_call_id)


def _describe(run: Run, call: ToolCallPart) -> RequestedCall:
    manager = run.ctx.deps.tool_manager
    tool = (manager.tools or {}).get(call.tool_name)
    if tool is None or manager.ctx is None:
        return RequestedCall(call.tool_call_id, call.tool_name, call.args, None, None)
    try:
        validated: dict[str, Any] = tool.args_validator.validate_json(
            call.args_as_json_str(), context=manager.ctx.validation_context
        )
        arguments = as_validated(call, validated, tool.tool_def)
    except Exception:  # the tool step meets the same error, and tells the model
        arguments = None
    return RequestedCall(call.tool_call_id, call.tool_name, call.args, tool.tool_def, arguments)
