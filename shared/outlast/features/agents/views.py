"""A named agent as the API shows it. Its state holds no text, so that is read from the ops that it points at."""

from datetime import UTC, datetime

from outlast.api import views
from outlast.api.admission import manifest
from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine import history, runs
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.agents import directory
from outlast.features.agents.directory import Address, Agent
from outlast.features.agents.state import MAX_HELD
from outlast.features.memory import Blocks, MemoryKept, entries, scope_of_agent, store
from outlast.features.mesh import MeshOptions
from outlast.features.reset import ResetKept
from outlast.loop.manifest import Manifest
from outlast.loop.state import OUTAGE
from outlast.loop.transcript import Transcript
from outlast.wire import Waiting
from outlast.wire import agents as wire

_ERRORS = {
    "inbox_full": f"The message {{message_id}} was refused: {MAX_HELD} were already held.",
    "episode_lost": "The op's episode could not be stored.",
    "facts_refused": "{count} facts from its episodes were not written: the memory block is full.",
    "op_failed": "The op failed.",
}


def no_agent(address: Address) -> Problem:
    return Problem(404, "agent_not_found", f"There is no agent {address}.")


def agent_at(kind: str, name: str, tenant: str | None) -> Agent:
    address = Address(request.tenant(tenant), kind, name)
    if not (agent := directory.find(request.engine, address)):
        raise no_agent(address)
    return agent


def as_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def summary(agent: Agent, deployed: Manifest) -> Json:
    state, kind = agent.state, deployed.kinds.get(agent.run.kind)
    wake_at, wake_reason = state.next_wake or (None, None)
    return {
        "agent_id": agent.address,
        "incarnation": agent.id,
        "version": agent.run.decided,
        "kind": agent.run.kind,
        "tenant": agent.run.tenant,
        "mesh": kind and kind.options(MeshOptions).mesh,
        "profile_version": state.profile_version,
        "status": state.status,
        "run_id": agent.op_id,
        "held": len(state.held),
        "segments": state.segments,
        "tokens_used": state.tokens,
        "last_active_at": as_time(state.active_at),
        "next_wake_at": wake_at and as_time(wake_at),
        "wake_reason": None if wake_reason == OUTAGE else wake_reason,  # which released clients would refuse
    }


def status_of(agent: Agent) -> str:
    """An op that was waiting may have had its decision, which the agent has yet to hear of."""
    op = agent.state.status == "waiting_approval" and agent.op_id and runs.find(request.engine, agent.op_id)
    return "running" if op and views.as_it_stands(request.engine, op).status != "suspended" else agent.state.status


def whole(agent: Agent) -> wire.Agent:
    engine, state = request.engine, agent.state
    op, answered = agent.op_id and runs.find(engine, agent.op_id), _run_holding(agent, "answer")
    waiting = views.open_waits_of(engine, op) if op else {"approvals": [], "deferred": []}
    details = {
        "status": status_of(agent),
        "waiting": views.waiting(engine, op) if op else _why_parked(agent),
        "flow_labels": state.labels,
        "last_answer": answered and history.result_of(engine, answered).get("output"),
        "last_error": _last_error(agent),
        "pause_reason": agent.pause_reason and engine.codec.decode(agent.id, agent.pause_reason),
        "heartbeat": engine.codec.decode(agent.id, agent.heartbeat) if agent.heartbeat else state.heartbeat,
        "notes": ResetKept.of(_kept(agent, "transcript")).notes,
        "memory": entries.texts(_memory(agent)),
        "workspace": state.workspace,
        "workspace_run_id": agent.holder_of("workspace"),
    }
    return wire.Agent.model_validate(summary(agent, manifest()) | waiting | details)


def transcript_holding(agent: Agent, part: str) -> tuple[Run, Transcript] | None:
    run_id = agent.holder_of(part)
    return request.services.transcripts.find(run_id) if run_id else None


def _why_parked(agent: Agent) -> Waiting | None:
    if not (state := agent.state).parked_until:
        return None
    error = _last_error(agent) if state.parked_for == OUTAGE else None
    since, until = as_time(state.parked_at or state.now), as_time(state.parked_until)
    return Waiting(reason=state.parked_for, cause=error.message if error else None, since=since, retry_at=until)


def _run_holding(agent: Agent, part: str) -> Run | None:
    run_id = agent.holder_of(part)
    return runs.find(request.engine, run_id) if run_id else None


def _kept(agent: Agent, part: str) -> Json:
    found = transcript_holding(agent, part)
    return found[1].kept if found else {}


def _memory(agent: Agent) -> Blocks:
    if (state := MemoryKept.of(_kept(agent, "memory")).memory) is not None:
        return state
    stored = store.find(request.engine, store.Scope(agent.run.tenant, scope_of_agent(agent.address)))
    return stored.blocks if stored else {}


def _last_error(agent: Agent) -> wire.AgentError | None:
    if not (error := agent.state.error):
        return None
    run = _run_holding(agent, "error")
    cause = {"code": error["code"], "message": _ERRORS[error["code"]].format(**error)}
    return wire.AgentError(
        **views.failure(history.result_of(request.engine, run)) if run else cause,
        at=as_time(error["at"]),
        run_id=run.id if run else None,
        message_id=error.get("message_id"),
    )
