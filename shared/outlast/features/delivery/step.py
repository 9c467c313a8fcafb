"""Note in each step what there is to deliver, and deliver it."""

from collections.abc import Sequence
from dataclasses import asdict

from outlast.engine import history
from outlast.engine.keyring import Erased
from outlast.engine.rows import StoredEvent
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.features.agents import directory
from outlast.features.agents.options import is_silent
from outlast.features.delivery import Delivery, DeliveryFacts, DeliveryOptions
from outlast.features.delivery.announcing import announce
from outlast.harness import definition_of
from outlast.logs import log_error, logger
from outlast.loop.hooks import Recorded, StepHooks
from outlast.loop.notify import was_taken
from outlast.loop.step import Step, info_of
from outlast.loop.transcript import reply_text
from outlast.loop.user_code import call
from outlast.loop.worker import WorkerContext
from outlast.text import as_text


class NoteWhatToDeliver(StepHooks):
    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        facts, noted, last = DeliveryFacts.of(step.facts), DeliveryFacts(), outcomes[-1]
        if step.options(DeliveryOptions).deliver and not facts.delivers:
            noted.update(DeliveryFacts(delivers=True))
        if last.type == "answered" and last.payload and (silent := is_silent(last.payload["output"])) != facts.silent:
            noted.update(DeliveryFacts(silent=silent))
        return Recorded(facts=noted) if noted else None


def deliver(worker: WorkerContext, claim: Claim) -> list[Outcome]:
    run_id, started = claim.run.id.rpartition(":")[0], history.one(worker.engine, claim.run.id, 1)
    try:
        is_notice = "notice" in started.data
        refusal = announce(worker, run_id, started.data) if is_notice else _hand_over(worker, run_id, started)
    except Erased:
        raise
    except Exception as error:
        log_error("a delivery failed", error, run_id=run_id)
        refusal = {"error": type(error).__name__}
    return [Outcome("delivery_failed", refusal) if refusal else Outcome("delivered", {})]


def _hand_over(worker: WorkerContext, run_id: str, started: StoredEvent) -> Json | None:
    delivery = _read(worker, run_id, started)
    definition = definition_of(worker.harness, delivery.kind)
    hook = definition and definition.options(DeliveryOptions).deliver
    if callable(hook):
        worker.runner.run(call(hook, delivery), worker.harness.hook_timeout)
    elif hook != "webhook":
        logger.info("delivery", extra={"run_id": run_id, "characters": len(delivery.text)})
    elif not worker.webhook:
        raise LookupError("this deployment has no webhook")
    else:
        data = {name: value for name, value in asdict(delivery).items() if name != "context"}
        reply = worker.webhook.post(run_id, delivery.key, "segment.ended", started.at, data)
        return None if was_taken(reply) else reply
    return None


def _read(worker: WorkerContext, run_id: str, started: StoredEvent) -> Delivery:
    run, transcript = worker.transcripts.get(run_id)
    stop, segment, text = started.data["stop"], started.data["segment"], ""
    if sequence := started.data["event"]:
        event, payload = history.event_at(worker.engine, run.id, sequence)
        text = as_text(payload["output"]) if stop == "completed" else reply_text(event, payload)
    notice = None if stop == "completed" else f"The run stopped early: {stop}."
    about = vars(info_of(run, transcript.task))
    if run.parent and not transcript.task:  # an op that stopped in its setup
        agent = directory.get(worker.engine, run.parent)
        about["agent"] = None if agent.state.is_schedule else agent.address
    return Delivery(**about, kind=run.kind, key=f"{run.id}:{segment}", stop=stop, text=text, notice=notice)
