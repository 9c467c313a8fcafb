"""Every activity, and the features that join a step, as the engine's worker sees them."""

from concurrent.futures import Future
from functools import partial
from weakref import WeakKeyDictionary

from outlast.bridge.warm import WarmMessages
from outlast.engine.change import Hook
from outlast.engine.codec import CorruptHistory
from outlast.engine.core import Engine
from outlast.engine.worker import Claim, Outcome
from outlast.logs import log_error
from outlast.loop import notify
from outlast.loop.call import make_call
from outlast.loop.harness import Harness, definition_of
from outlast.loop.reset import reset_context
from outlast.loop.runner import Runner
from outlast.loop.shortening import shorten
from outlast.loop.skills import offer_skills
from outlast.loop.step import Feature, Proceed, Step, failure
from outlast.loop.tracing import step_span
from outlast.loop.transcript import Transcript, Transcripts
from outlast.loop.turn import take_turn
from outlast.spend.cache import reuse_answers
from outlast.spend.meter import meter_spend, settlement

FEATURES: tuple[Feature, ...] = (meter_spend, reuse_answers, offer_skills, shorten, reset_context)


class AgentActivities:
    def __init__(self, engine: Engine, harness: Harness, webhook: notify.Webhook | None) -> None:
        self._engine = engine
        self._harness = harness
        self._webhook = webhook
        self._transcripts = Transcripts(engine)
        self._warm: WeakKeyDictionary[Transcript, WarmMessages] = WeakKeyDictionary()
        self._runner = Runner()

    def perform(self, claim: Claim, revoked: Future[None]) -> list[Outcome]:
        with step_span(claim):
            return self._perform(claim, revoked)

    def _perform(self, claim: Claim, revoked: Future[None]) -> list[Outcome]:
        run, type = claim.run, claim.task.type
        if type == "notify":
            return notify.notify(self._engine, self._webhook, claim)
        definition = definition_of(self._harness, run.kind)
        if definition is None:
            return [_cannot_begin(claim, "unknown_kind", f"The deployed harness has no agent named {run.kind!r}.")]
        try:
            transcript = self._transcripts.of(run, claim.events)
        except CorruptHistory as error:
            log_error("history is corrupt", error, run_id=run.id)
            return [_cannot_begin(claim, "corrupt_history", error)]
        warm = self._warm.setdefault(transcript, WarmMessages())
        step = Step(claim, self._harness, definition, transcript, warm, self._runner, self._engine)
        proceed: Proceed = partial(take_turn, step, revoked) if step.is_turn else partial(make_call, step)
        for feature in reversed(FEATURES):
            proceed = partial(feature, step, proceed)
        return proceed()

    def timeout(self, type: str) -> float:
        harness = self._harness
        if type == "model":
            return harness.model_timeout + harness.policy_timeout
        return harness.tool_timeout if type == "tool" else 3 * notify.TIMEOUT_SECONDS

    @property
    def must_retire(self) -> bool:
        return self._runner.is_stuck

    def close(self) -> None:
        self._runner.close()


def _cannot_begin(claim: Claim, code: str, cause: BaseException | str) -> Outcome:
    outcome = failure("turn_failed" if claim.task.type == "model" else "tool_failed", code, cause)
    outcome.hooks.append(Hook("settle", settlement(claim, [{"number": 0}])))  # what its claim may have reserved
    return outcome
