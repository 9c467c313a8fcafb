"""A score is a run of one step, so that its verdict is recorded, retried and ledgered as a turn is."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from pydantic_ai import RunUsage

from outlast.bridge.boundary import Exchange
from outlast.bridge.messages import json_size
from outlast.bridge.requests import Halt
from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.harness import scorer_of
from outlast.loop.runner import Overran
from outlast.loop.setup import call
from outlast.loop.step import Proceed, Step, counted, failure
from outlast.loop.turn import failed_turn
from outlast.scorers import Attempt, Misconfigured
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


class _Calls:
    """Sees the scorer's requests before the meter does, and what became of them."""

    def __init__(self, step: Step) -> None:
        self.usage = RunUsage()
        self.refusal: Halt | Misconfigured | None = None  # which stands even if the scorer swallows it
        self._inner, step.interceptors = step.interceptors, [self._intercept]

    @asynccontextmanager
    async def _intercept(self, exchange: Exchange) -> AsyncIterator[None]:
        [meter] = self._inner
        try:
            if not _ASKING.get():
                raise Misconfigured("A scorer may call a model only through `attempt.ask`.")
            async with meter(exchange):
                yield
        except (Halt, Misconfigured) as refusal:
            self.refusal = refusal
            raise
        if exchange.response:
            self.usage.requests += 1
            self.usage.incr(exchange.response.usage)


def run_as_score(step: Step, proceed: Proceed) -> list[Outcome]:
    if not (wanted := step.state.facts.get("score")):
        return proceed()
    named = step.transcripts.get(step.claim.run.parent or "")[1].task["scorer"]
    if not (scorer := scorer_of(step.harness, named["id"])):
        return [failure("turn_failed", "unknown_scorer", f"There is no scorer {named['id']!r}.")]
    if not (attempt := _attempt(step, wanted, named)):
        return [Outcome("bound_reached", {"stop": "transcript_full"})]
    calls = _Calls(step)
    failed: Exception | None = None
    try:
        verdict = _checked(step.run(call(scorer, attempt), step.harness.score_timeout, step.revoked))
    except Exception as error:
        failed = TimeoutError("the score passed `score_timeout`") if isinstance(error, Overran) else error
    if isinstance(calls.refusal, Halt):
        return [Outcome(calls.refusal.type, calls.refusal.data | {"usage": counted(calls.usage)})]
    if failed := calls.refusal or failed:
        return [failed_turn(step, failed, calls.usage)]
    step.facts["accepted"] = "score" in verdict
    return [Outcome("answered", {"usage": counted(calls.usage)}, {"output": verdict})]


def _attempt(step: Step, wanted: Json, named: Json) -> Attempt | None:
    """None if it is too large to send."""
    run, transcript = step.transcripts.get(wanted.get("of") or step.claim.run.parent or "")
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
        input=transcript.task.get("input"),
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
