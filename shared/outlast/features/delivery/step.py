"""Note in each step what there is to deliver, and deliver it."""

from collections.abc import Sequence
from dataclasses import asdict

from outlast.engine import history
from outlast.engine.worker import Claim, Outcome
from outlast.features.agents import directory
from outlast.features.agents.options import is_silent
from outlast.features.delivery import Delivery, DeliveryFacts, DeliveryOptions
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
    delivery = _read(worker, claim)
    definition = definition_of(worker.harness, claim.run.kind)
    hook = definition and definition.options(DeliveryOptions).deliver
    try:
        if callable(hook):
            worker.runner.run(call(hook, delivery), worker.harness.hook_timeout)
        elif hook != "webhook":
            logger.info("delivery", extra={"run_id": delivery.run_id, "characters": len(delivery.text)})
        elif not worker.webhook:
            raise LookupError("this deployment has no webhook")
        else:
            data = {name: value for name, value in asdict(delivery).items() if name != "context"}
            if not was_taken(status := worker.webhook.post(delivery.run_id, delivery.key, "segment.ended", data)):
                return [Outcome("delivery_failed", {"status": status})]
    except Exception as error:
        log_error("a delivery failed", error, run_id=delivery.run_id)
        return [Outcome("delivery_failed", {"error": type(error).__name__})]
    return [Outcome("delivered", {})]


def _read(worker: WorkerContext, claim: Claim) -> Delivery:
    [started] = history.read(worker.engine, claim.run.id, 0, 1)
    run, transcript = worker.transcripts.get(claim.run.id.rpartition(":")[0])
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
