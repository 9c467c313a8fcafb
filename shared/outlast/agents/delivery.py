"""Hand a segment's result to the app: to the log, to the operator's webhook, or to a function."""

from dataclasses import asdict

from outlast.agents import directory
from outlast.engine import history
from outlast.engine.worker import Claim, Outcome
from outlast.logs import log_error, logger
from outlast.loop.context import Delivery
from outlast.loop.harness import definition_of
from outlast.loop.heartbeat import is_silent
from outlast.loop.notify import was_taken
from outlast.loop.setup import call
from outlast.loop.step import Proceed, Step, info_of
from outlast.loop.transcript import reply_text
from outlast.loop.worksite import Worksite
from outlast.text import as_text


def note_what_to_deliver(step: Step, proceed: Proceed) -> list[Outcome]:
    if step.profile.deliver and not step.state.facts.get("delivers"):
        step.facts["delivers"] = True
    outcomes = proceed()
    if (last := outcomes[-1]).type == "answered" and last.payload:
        silent = is_silent(last.payload["output"])
        step.facts |= {"silent": silent} if silent != step.state.facts.get("silent", False) else {}
    return outcomes


def deliver(site: Worksite, claim: Claim) -> list[Outcome]:
    delivery = _read(site, claim)
    definition = definition_of(site.harness, claim.run.kind)
    hook = definition and definition.profile.deliver
    try:
        if callable(hook):
            site.runner.run(call(hook, delivery), site.harness.hook_timeout)
        elif hook != "webhook":
            logger.info("delivery", extra={"run_id": delivery.run_id, "characters": len(delivery.text)})
        elif not site.webhook:
            raise LookupError("this deployment has no webhook")
        else:
            data = {name: value for name, value in asdict(delivery).items() if name != "context"}
            if not was_taken(status := site.webhook.post(delivery.run_id, delivery.key, "segment.ended", data)):
                return [Outcome("delivery_failed", {"status": status})]
    except Exception as error:
        log_error("a delivery failed", error, run_id=delivery.run_id)
        return [Outcome("delivery_failed", {"error": type(error).__name__})]
    return [Outcome("delivered", {})]


def _read(site: Worksite, claim: Claim) -> Delivery:
    [started] = history.read(site.engine, claim.run.id, 0, 1)
    run, transcript = site.transcripts.get(claim.run.id.rpartition(":")[0])
    stop, segment, text = started.data["stop"], started.data["segment"], ""
    if sequence := started.data["event"]:
        event, payload = history.event_at(site.engine, run.id, sequence)
        text = as_text(payload["output"]) if stop == "completed" else reply_text(event, payload)
    notice = None if stop == "completed" else f"The run stopped early: {stop}."
    about = vars(info_of(run, transcript.task))
    if run.parent and not transcript.task:  # an op that stopped in its setup
        agent = directory.get(site.engine, run.parent)
        about["agent"] = None if agent.state.is_schedule else agent.address
    return Delivery(**about, kind=run.kind, key=f"{run.id}:{segment}", stop=stop, text=text, notice=notice)
