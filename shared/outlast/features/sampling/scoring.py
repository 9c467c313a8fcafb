"""A score is a run of one step, so that its verdict is recorded, retried and ledgered as a turn is."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from pydantic_ai import RunUsage

from outlast.bridge.boundary import Exchange, Interceptor
from outlast.bridge.messages import json_size
from outlast.bridge.requests import Halt, stop
from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.sampling import SamplingFacts, SamplingTask
from outlast.features.sampling.scorers import Attempt, Misconfigured
from outlast.harness import scorer_of
from outlast.loop.hooks import Resolved, StepHooks
from outlast.loop.step import Step, failure
from outlast.loop.stored import HELPER, LoopTask
from outlast.loop.turn import failed_turn
from outlast.loop.usage import counted
from outlast.loop.user_code import call
from outlast.text import as_text, first_bytes

MAX_REASON_BYTES, MAX_RESULT_BYTES = 4096, 16 * 1024

_ASKING = ContextVar("outlast_asking", default=False)


@dataclass(frozen=True, kw_only=True)
class _Metered(Attempt):
    timeout: float

    async def ask(self, prompt: str, instructions: str | None = None) -> str:
        token = _ASKING.set(True)
        try:
            async with asyncio.timeout(self.timeout):
                return await super().ask(prompt, instructions)
        finally:
            _ASKING.reset(token)


class RunAsScore(StepHooks):
    def __init__(self) -> None:
        self.usage = RunUsage()
        self.share: int | None = None
        self.refusal: Halt | Misconfigured | None = None  # which stands even if the scorer swallows it

    def resolve(self, step: Step) -> Resolved | None:
        return Resolved(heirs=[HELPER], profile={"route": None}) if SamplingFacts.of(step.facts).score else None

    def instead(self, step: Step) -> list[Outcome] | None:
        if not (wanted := SamplingFacts.of(step.facts).score):
            return None
        named = SamplingTask.of(step.worker.transcripts.get(step.claim.run.parent or "")[1].task).scorer or {}
        if not (scorer := scorer_of(step.harness, named["id"])):
            return [failure("turn_failed", "unknown_scorer", f"There is no scorer {named['id']!r}.")]
        if not (attempt := _attempt(step, wanted, named)):
            return [Outcome("bound_reached", {"stop": "transcript_full"})]
        failed: Exception | None = None
        try:
            verdict = _checked(step.run(call(scorer, attempt), step.harness.score_timeout, step.revoked))
        except Exception as error:
            failed = error
        if isinstance(self.refusal, Halt):
            return [Outcome(self.refusal.type, self.refusal.data | {"usage": counted(self.usage)})]
        if failed := self.refusal or failed:
            return [failed_turn(step, failed, self.usage, "the score passed `score_timeout`")]
        step.pending.facts |= SamplingFacts(accepted="score" in verdict)
        return [Outcome("answered", {"usage": counted(self.usage)}, {"output": verdict})]

    def intercept(self, step: Step) -> Interceptor | None:
        self.share = step.state.limits.max_total_tokens
        return self._intercept if SamplingFacts.of(step.facts).score else None

    @asynccontextmanager
    async def _intercept(self, exchange: Exchange) -> AsyncIterator[None]:
        """It sees the scorer's requests before the meter does, and what became of them."""
        try:
            if not _ASKING.get():
                raise Misconfigured("A scorer may call a model only through `attempt.ask`.")
            if self.share and self.usage.total_tokens >= self.share:
                raise stop("tokens_exhausted")
            yield
        except (Halt, Misconfigured) as refusal:
            self.refusal = refusal
            raise
        if exchange.response:
            self.usage.requests += 1
            self.usage.incr(exchange.response.usage)


def _attempt(step: Step, wanted: Json, named: Json) -> Attempt | None:
    """None if it is too large to send."""
    run, transcript = step.worker.transcripts.get(wanted.get("of") or step.claim.run.parent or "")
    result = (
        history.event_at(step.engine, run.id, wanted["answer"])[1]
        if "answer" in wanted
        else history.result_of(step.engine, run)
    )
    results = [
        {
            "tool": part["tool_name"],
            "outcome": part["outcome"],
            "content": first_bytes(as_text(part["content"]), MAX_RESULT_BYTES),
        }
        for message in transcript.closed(run)
        for part in message["parts"]
        if part["part_kind"] == "tool-return"
    ]
    attempt = _Metered(
        input=LoopTask.of(transcript.task).input,
        answer=result.get("output", ""),
        stop="completed" if "answer" in wanted else run.stop or run.status,
        target=named.get("target"),
        judge_model=step.harness.models.get(named.get("model", "")),
        timeout=step.harness.model_timeout,
    )
    room = (step.state.limits.max_request_bytes or math.inf) - json_size([attempt.input, attempt.answer])
    return None if room < 0 else replace(attempt, tool_results=results if json_size(results) <= room else ())


def _checked(verdict: object) -> Json:
    match dict(verdict) if isinstance(verdict, Mapping) else verdict:
        case {"score": int() | float() as score, **rest} if not rest and math.isfinite(score):
            return {"score": float(score) + 0.0}  # which makes -0.0 plain
        case {"reject": str(reason), **rest} if not rest:
            return {"reject": first_bytes(reason, MAX_REASON_BYTES)}
    raise ValueError('a scorer must return {"score": <a finite number>} or {"reject": <text>}')
