"""The tool activity: one call of the round."""

import asyncio
import hashlib
from dataclasses import dataclass, field, replace

from pydantic_ai import ToolApproved, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolReturnPart

from outlast.bridge.errors import describe
from outlast.bridge.mcp_errors import failure_behind
from outlast.bridge.messages import json_size
from outlast.bridge.streaming import ShowEmitted
from outlast.bridge.tool_step import Awaits, Denied, NotBegun, ToolResult, run_tool_step
from outlast.bridge.versions import tool_out_of_retries
from outlast.engine.lease import may_go_on
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.logs import log_error
from outlast.loop.approvals import ask
from outlast.loop.context import CURRENT_CALL, CallInfo, RetryLater
from outlast.loop.flow import TOOL_ATTEMPTS
from outlast.loop.hooks import JudgedCall
from outlast.loop.inner_calls import count_calls_inside
from outlast.loop.outages import backoff, stops_all_work, wait_out
from outlast.loop.policy import UNDECIDED, Deny, Question, Verdict, unmet
from outlast.loop.results import fit
from outlast.loop.round import CallRecord
from outlast.loop.runner import Overran
from outlast.loop.state import RETRY
from outlast.loop.step import Step, failure, with_traceback
from outlast.loop.stops import interruption
from outlast.loop.tools import MAX_RETRIES, declares, effect_of, is_unchanged, retries_of
from outlast.loop.usage import counted


@dataclass
class _Checks:
    step: Step
    call: CallRecord
    round: int
    tool: ToolDefinition | None = None
    question: Question = field(default_factory=Question)

    def only_reads(self, tool: ToolDefinition) -> bool:
        return effect_of(tool) == "read_only"

    @property
    def _has_begun(self) -> bool:
        """A durable tool that is entered again has passed its checks, and is partly done."""
        return "entered" in self.step.claim.task.input

    def admit(self, tool: ToolDefinition | None) -> None:
        self.tool = tool
        if self._has_begun:
            if not (tool and declares(tool, "durable")):
                raise ToolFailed(f"`{self.call.tool}` was begun, but is no longer durable. Its outcome is unknown.")
            return
        if not (is_unchanged(tool, self.call.fingerprint) if tool else self.call.fingerprint is None):
            change = "has changed" if tool else "was removed"
            raise ToolFailed(f"Not run: the tool `{self.call.tool}` {change} since this call was made.")

    async def needs_approval(self, tool: ToolDefinition, arguments: Json, *, nested: bool) -> bool:
        if self._has_begun and not nested:
            return False
        if refusal := self.step.refusal(tool.name, tool):
            raise Denied(refusal.reason)
        # An edit, or a hook of the agent's, may have made the arguments other than those that the policy saw.
        judged = not nested and self.call.judged == self.step.digest(arguments)
        verdict: Verdict = "allow" if judged else await self._policy(tool, arguments)
        verdict = self.step.judged(
            JudgedCall(self.step.position, self.call.id, tool.name, tool, verdict, nested=nested)
        )
        if isinstance(verdict, Deny):
            raise Denied(verdict.reason)
        # Opening the agent may have taken a while, and the run may have been stopped meanwhile.
        if effect_of(tool) != "read_only" and not may_go_on(self.step.engine.database, self.step.claim.task):
            raise Denied("Not run: the run was stopped first, or another worker has this call.")
        if isinstance(verdict, Question) and not nested:
            self.question = verdict
            # Or an edit could turn a call that anyone may approve into one that only some may.
            if self.call.decision and (needed := unmet(verdict.terms, self.call.decision)):
                raise Denied(f"Not run: as it now stands, this call must be approved by {needed}.")
        return isinstance(verdict, Question)

    async def _policy(self, tool: ToolDefinition, arguments: Json) -> Verdict:
        try:
            async with asyncio.timeout(self.step.harness.policy_timeout):
                return await self.step.consult_policy(tool, arguments, self.round, dict(self.step.state.usage))
        except TimeoutError:
            return UNDECIDED


def make_call(step: Step) -> list[Outcome]:
    """A cancel stops only an `interruptible` call: half a refund is worse than a whole one."""
    transcript, harness, position = step.transcript, step.harness, step.position
    round, carry = transcript.round, transcript.carry
    assert round
    assert carry is not None
    call, interruptible = round.calls[position], step.state.calls[position].interruptible
    answer = step.offered.answer or call.answer  # it has no body to run, and what was done elsewhere must be recorded
    if not answer and (step.claim.stop or step.state.interrupted):
        return [*interruption(step.claim.stop), Outcome("tool_postponed", dict(step.claim.task.input))]
    key = hashlib.sha256(f"{round.begun_in or step.info.run_id}:{round.step}:{position}".encode()).hexdigest()[:32]
    approval = ToolApproved(override_args=call.decision.get("arguments")) if call.decision else None
    checks, opening = _Checks(step, call, round.step), step.opening
    if live := step.live(position=position, attempt=step.claim.task.attempt):
        opening = replace(opening, capabilities=[*opening.capabilities, ShowEmitted(live)])

    async def run() -> ToolResult | Awaits:
        CURRENT_CALL.set(CallInfo(**vars(step.info), key=key, step=round.step, **step.offered.call_info))
        count_calls_inside(step.info.run_id, call.id)
        history = step.warm.load(transcript.messages)
        return await run_tool_step(opening, history, carry, call.id, checks, approval, answer)

    def error_result(text: str, raised: Exception | None = None) -> ToolResult:
        return ToolResult([ToolReturnPart(call.tool, text, call.id, outcome="failed")], raised=raised)

    try:
        result = step.run(run(), harness.tool_timeout, step.revoked if interruptible else None)
    except NotBegun as failed:
        assert failed.__cause__
        return [_not_begun(step, failed.__cause__)]
    except Overran:
        if interruptible and step.revoked.done():
            return [Outcome("call_interrupted", {"position": position})]
        result = error_result(f"The call passed `tool_timeout` ({harness.tool_timeout:g} s). Its outcome is unknown.")
    except Exception as error:
        if tool_out_of_retries(error) is not None:
            return [failure("tool_failed", "tool_retries_exhausted", error, position=position)]
        result = error_result(describe(error), error)
    if step.pending.unfinished:
        return step.pending.unfinished
    if isinstance(result, Awaits):
        person, schema = checks.question if result.approval else None, result.tool.parameters_json_schema
        about: Json = {"metadata": result.metadata, "is_client_tool": _is_the_callers(step, call)}
        return [ask(person, round.step, position, call.id, call.tool, result.arguments, schema, **about)]
    if result.raised:
        step.pending.raised = result.raised
        log_error("a tool raised", result.raised, run_id=step.info.run_id)
        if (pause := _pause_before_retry(step, checks.tool, result.raised)) is not None:
            wait = {"waiting_for": RETRY, "retry_after": pause, "usage": counted(result.effects.usage)}
            return [_postponed(step, result.raised, "retried", wait)]

    parts = fit(result.parts, 0 if step.offered.whole_results else harness.tool_output_limit, harness.max_result_bytes)
    data = result_data(step, call, parts)
    if usage := counted(result.effects.usage):
        data["usage"] = usage
    kept = {"kept": step.pending.kept} if step.pending.kept else {}
    payload = {"parts": parts, "effects": result.effects.dump()} | kept | (live.to_record if live else {})
    completed = Outcome(
        "tool_completed", data, payload | ({"output": result.output} if result.output else {}), lasting=True
    )
    return [with_traceback(completed, result.raised) if result.raised else completed]


def _not_begun(step: Step, error: BaseException) -> Outcome:
    log_error("a call could not begin", error, run_id=step.info.run_id)
    if wait := wait_out(step, error):
        return _postponed(step, error, "postponed", wait)
    return failure("tool_failed", "agent_error", error, position=step.position, **stops_all_work(step, error))


def _pause_before_retry(step: Step, tool: ToolDefinition | None, error: Exception) -> float | None:
    retried = step.claim.task.input.get("retried", 0)
    if not tool or declares(tool, "at_most_once") or retried >= MAX_RETRIES:
        return None
    if isinstance(error, RetryLater):
        return error.after
    lost_its_server = effect_of(tool) == "read_only" and failure_behind(error)
    return backoff(retried) if retried < max(retries_of(tool), TOOL_ATTEMPTS - 1 if lost_its_server else 0) else None


def _postponed(step: Step, error: BaseException, counted_as: str, wait: Json) -> Outcome:
    input = step.claim.task.input
    again = input | {counted_as: input.get(counted_as, 0) + 1}
    return failure("tool_postponed", "agent_error", error, position=step.position, input=again, **wait)


def _is_the_callers(step: Step, call: CallRecord) -> bool:
    return any(tool["name"] == call.tool for tool in step.task.client_tools or ())


def result_data(step: Step, call: CallRecord, parts: list[Json]) -> Json:
    return {
        "position": step.position,
        # A name that the model made up, or that the caller gave, is text.
        **(
            {"names_its_tool": True}
            if _is_the_callers(step, call)
            else {"tool": call.tool if call.fingerprint else None}
        ),
        "outcome": parts[0]["outcome"],
        "bytes": json_size(parts),
        "digest": step.digest([part.get("content") for part in parts]),
    }
