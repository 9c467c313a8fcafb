"""Every activity, as the engine's worker sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from outlast.bridge.errors import retry_after
from outlast.bridge.members import can_share_a_process
from outlast.bridge.warm import WarmMessages
from outlast.engine.codec import CorruptHistory
from outlast.engine.core import Engine
from outlast.engine.ports import Bus
from outlast.engine.worker import Claim, Outcome
from outlast.harness import Harness, definition_of, definitions_of
from outlast.logs import log_error
from outlast.loop import notify
from outlast.loop.context import STEPS_IN_FLIGHT
from outlast.loop.feature import load_all, load_named
from outlast.loop.hooks import StepHooks
from outlast.loop.outages import until_storage_is_back
from outlast.loop.phases import run_phases
from outlast.loop.runner import Runner
from outlast.loop.step import Step, failure
from outlast.loop.stored import LoopFacts, LoopTask
from outlast.loop.tracing import step_span
from outlast.loop.transcript import Transcript, Transcripts
from outlast.loop.worker import WorkerContext


class AgentActivities:
    def __init__(
        self,
        engine: Engine,
        harness: Harness,
        webhook: notify.Webhook | None,
        api_url: str = "",
        bus: Bus | None = None,
    ) -> None:
        self._worker = WorkerContext(engine, harness, webhook, bus, Runner(), Transcripts(engine), api_url)
        self._warm: WeakKeyDictionary[Transcript, WarmMessages] = WeakKeyDictionary()
        self._hooks: Sequence[type[StepHooks]] = load_all("step")
        self._others: Mapping[str, Callable[[WorkerContext, Claim], list[Outcome]]] = {
            "notify": notify.notify,
            **load_named("activities"),
        }

    def perform(self, claim: Claim, revoked: Future[None]) -> list[Outcome]:
        other = self._others.get(claim.task.type)
        STEPS_IN_FLIGHT.add(revoked)
        try:
            with step_span(claim), self._worker_for(claim) as worker:
                return other(worker, claim) if other else self._take_step(worker, claim, revoked)
        finally:
            STEPS_IN_FLIGHT.discard(revoked)

    @contextmanager
    def _worker_for(self, claim: Claim) -> Iterator[WorkerContext]:
        if not (claim.invocation and claim.invocation.is_shared):
            yield self._worker
            return
        with self._worker.transcripts.apart(claim.run.id) as transcripts:
            yield replace(self._worker, transcripts=transcripts)

    def _take_step(self, worker: WorkerContext, claim: Claim, revoked: Future[None]) -> list[Outcome]:
        run, hooks = claim.run, [make() for make in self._hooks]

        def without_a_step(outcome: Outcome) -> list[Outcome]:
            return [replace(outcome, hooks=[sql for each in hooks for sql in each.record_without_step(claim)])]

        def cannot_begin(code: str, cause: BaseException | str) -> list[Outcome]:
            type = "tool_failed" if claim.task.type == "tool" else "turn_failed"
            facts = LoopFacts(kind_is_gone=True, blocked=True) if code == "unknown_kind" else LoopFacts(is_corrupt=True)
            return without_a_step(failure(type, code, cause, facts=facts))

        if not (definition := definition_of(worker.harness, run.kind)):
            return cannot_begin("unknown_kind", f"The deployed harness has no agent named {run.kind!r}.")
        try:
            transcript = worker.transcripts.of(run, claim.events)
        except CorruptHistory as error:
            log_error("history is corrupt", error, run_id=run.id)
            return cannot_begin("corrupt_history", error)
        except Exception as error:
            if retry_after(error) is None:
                raise
            log_error("history cannot be read just now", error, run_id=run.id)
            return without_a_step(until_storage_is_back(claim))
        state, task = worker.engine.workflows[run.workflow].load(run.state or {}), LoopTask.of(transcript.task)
        warm = self._warm.setdefault(transcript, WarmMessages())
        return run_phases(Step(worker, claim, revoked, state, task, transcript, warm, definition, hooks))

    def may_share(self) -> tuple[str, Sequence[str]]:
        return "model", self._kinds_that_share

    @cached_property
    def _kinds_that_share(self) -> list[str]:
        definitions = definitions_of(self._worker.harness).items()
        return [kind for kind, each in definitions if not each.function and can_share_a_process(each.agent)]

    def ping(self) -> Future[None]:
        return self._worker.runner.ping()

    def end_chain(self) -> None:
        self._worker.runner.release()

    def timeout(self, type: str) -> float:
        harness = self._worker.harness
        if type == "model":
            return harness.model_timeout + harness.policy_timeout
        return (
            harness.tool_timeout if type in ("tool", "enter") else max(harness.hook_timeout, 3 * notify.TIMEOUT_SECONDS)
        )

    @property
    def must_retire(self) -> bool:
        return self._worker.runner.is_stuck

    def close(self) -> None:
        self._worker.runner.close()
