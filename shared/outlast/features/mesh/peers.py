"""Put a delegation in a durable peer's inbox, unless that would deadlock."""

import hashlib
from contextlib import suppress

from outlast.engine import history
from outlast.engine.change import LockedChange, NoSuchRun
from outlast.engine.codec import owner_of
from outlast.engine.database import load_queries
from outlast.engine.keyring import Erased
from outlast.engine.worker import Claim, Outcome
from outlast.features.agents import directory
from outlast.features.agents.directory import Address, state_of, tell
from outlast.features.agents.state import MAX_HELD
from outlast.features.mesh import MeshFacts, MeshTask
from outlast.features.mesh.grants import mandate_of
from outlast.loop.feature import facts_for, task_for
from outlast.loop.state import STATE
from outlast.loop.stops import interruption
from outlast.loop.stored import PEER, LoopTask
from outlast.loop.worker import WorkerContext

SQL = load_queries("outlast.features.mesh")


def ask_peer(worker: WorkerContext, claim: Claim) -> list[Outcome]:
    if claim.stop:
        return interruption(claim.stop)
    engine, run, request = worker.engine, claim.run, claim.task.input["request"]
    state, name = STATE.validate_python(run.state), claim.task.input["peer"]
    kind, _, agent_name = MeshFacts.of(state.facts).peers[name]["agent_id"].partition("/")
    id = f"peer:{hashlib.sha256(f'{run.id} {request}'.encode()).hexdigest()[:32]}"
    mandate = mandate_of(state).outbound(name, claim.task.input["labels"])
    # An op's first event is its agent's to write, so the facts that it inherits travel in its message.
    task = task_for(PEER, worker.transcripts.of(run).task) | {"facts": facts_for(PEER, state.facts)}
    task |= MeshTask(mandate=mandate.stored())
    task |= LoopTask(input=history.event_at(engine, run.id, request)[1]["input"])

    def receive(locked: LockedChange) -> str | None:
        session, peer = locked.session, locked.run.id
        if session.one(directory.SQL["read_message"], run_id=peer, id=id):
            return None
        session.all(SQL["lock_asking"], tenant=run.tenant)  # of two that ask each other at once, one sees the other
        if session.one(SQL["waits_on"], agent=peer, other=owner_of(run.id)):
            return "deadlock"
        if len(state_of(locked).held) >= MAX_HELD:
            return "peer_unavailable"
        session.all(SQL["insert_question"], run_id=peer, id=id, payload=payload, asker=run.id)
        locked.call(keep)
        asker = {"run_id": run.id, "request": request, "peer": peer, "mesh": MeshFacts.of(state.facts).mesh}
        tell(locked, "message_received", id=id, urgency="queue", by=run.id, asker=asker)
        return None

    verdict: str | None = "peer_unavailable"
    if agent := directory.find(engine, Address(run.tenant, kind, agent_name)):
        with suppress(NoSuchRun, Erased):
            payload, keep = engine.offer(agent.id, task)
            verdict = engine.change(agent.id, receive)
    return [Outcome("peer_refused", {"request": request, "verdict": verdict}) if verdict else Outcome("peer_asked", {})]
