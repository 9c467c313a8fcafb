"""Send a notice to the webhook or the bus. The bus gets no text, only what is stored in the clear."""

from outlast.engine import history, runs, waits
from outlast.engine.core import Engine
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.features.agents import directory
from outlast.loop.approvals import as_approval
from outlast.loop.notify import was_taken
from outlast.loop.state import LOOP
from outlast.loop.stored import LoopFacts, facts_in
from outlast.loop.worker import WorkerContext


def announce(worker: WorkerContext, run_id: str, notice: Json) -> Json | None:
    """The webhook's reply, if it did not take it."""
    engine, type = worker.engine, notice["notice"]
    if not (run := runs.find(engine, run_id)):
        raise Erased(run_id)
    event = history.one(engine, run_id, notice["event"])
    wait = waits.find(engine, run_id, event.data["signal"]) if "signal" in event.data else None
    data = _about(engine, run, event)
    if wait:
        data |= {"signal": wait.signal, "deadline": wait.deadline.isoformat()}
    if notice["to"] == "bus":
        if not worker.bus:
            raise LookupError("this deployment has no event bus")
        worker.bus.publish(type, event.at, data)
        return None
    if not worker.webhook:
        raise LookupError("this deployment has no webhook")
    if wait:
        data |= as_approval(wait, engine.codec.decode(run_id, wait.question)).model_dump(mode="json")
    reply = worker.webhook.post(run_id, str(event.sequence), type, event.at, data)
    return None if was_taken(reply) else reply


def _about(engine: Engine, run: Run, event: StoredEvent) -> Json:
    owner = run.id.partition(":")[0]
    root = run if owner == run.id else runs.find(engine, owner) or run
    first = root.state or history.start_of(engine, root.id)
    data = {"run_id": run.id, "sequence": event.sequence, "kind": run.kind, "purpose": run.purpose}
    data |= {"tenant": run.tenant, "thread_id": run.thread_id, "tags": LoopFacts.of(facts_in(first)).tags}
    data["agent"] = directory.get(engine, root.id).address if root.workflow != LOOP else None
    if event.type == "run_ended":
        return data | {"status": run.status, "stop": run.stop, "failure": run.failure}
    return data | ({"reason": event.data["reason"]} if event.type == "parked" else {})
