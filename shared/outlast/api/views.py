"""Rows as the API shows them."""

from dataclasses import replace

from outlast import wire
from outlast.api.paging import fitting
from outlast.engine import history, runs, waits
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.jobs.flow import ADOPTION
from outlast.loop.approvals import as_approval
from outlast.loop.limits import Bounds, Limits
from outlast.loop.state import APPROVAL, RESULT
from outlast.loop.transcript import reply_text
from outlast.mesh.flow import steps_used

MAX_LISTED_APPROVALS = 500
_LOST = {"code": "worker_lost", "message": "The worker was lost in every attempt at a model call."}

# What an event shows of its payload. Nothing else leaves: a payload may hold a link's token.
_SHOWN = {
    "approval_requested": ("tool", "arguments"),
    "result_requested": ("tool", "arguments"),
    "wait_answered": ("arguments", "reason"),
    "steered": ("input",),
    "answer_rejected": ("reason",),
    "adoption_requested": ("arguments",),
    "delegation_requested": ("input",),
    "turn_failed": ("failure",),
    "tool_failed": ("failure",),
}
# And of its data. The rest is the engine's own, and free to change.
_PUBLIC = {
    *("attempt", "by", "bytes", "cache_hit", "child", "decision", "delay", "error", "forked_from", "held_for", "id"),
    *("op", "outcome", "peer", "position", "repeats", "reset", "retry_after", "signal", "status", "stop", "task"),
    *("timeout", "tool", "unpriced", "usage", "verdict", "version", "waiting_for"),
}


def summary(run: Run) -> Json:
    state = run.state or {}
    usage, facts = state.get("usage", {}), state.get("facts", {})
    return {
        "run_id": run.id,
        "thread_id": run.thread_id,
        "trace_id": run.trace_id,
        "parent_run_id": run.parent,
        "kind": run.kind,
        "purpose": run.purpose,
        "profile_version": facts.get("profile_version"),
        "tenant": run.tenant,
        "status": run.status,
        "stop": run.stop,
        "usage": usage,
        "cost_usd_micros": usage.get("cost_usd_micros"),
        "unpriced": state.get("unpriced", 0),
        "rounds": state.get("rounds", 0),
        "steps_used": steps_used(state),
        "mesh": facts.get("mesh"),
        "flow_labels": state.get("labels", []),
        "resets": state.get("resets", 0),
        "tool_calls": state.get("tool_calls", 0),
        "followup_dropped": bool(facts.get("booking") and run.ended_at and run.status != "completed"),
        "workspace": facts.get("workspace"),
        "last_sequence": run.sequence,
        "stalled": run.stalled_at is not None,
        "created_at": run.created_at,
        "ended_at": run.ended_at,
    }


def _delegations(run: Run) -> list[Json]:
    records = (run.state or {}).get("facts", {}).get("delegations", ())
    return [record | ({"run_id": f"{run.id}:{record['child']}"} if "child" in record else {}) for record in records]


def _rejections(engine: Engine, run: Run) -> list[str]:
    scores = (runs.find(engine, f"{run.id}:{name}") for name in (run.state or {}).get("facts", {}).get("rejected", ()))
    return [history.result_of(engine, score)["output"]["reject"] for score in scores if score]


def as_it_stands(engine: Engine, run: Run) -> Run:
    """A child that was waiting may have had its answer, which those above it have yet to hear of."""
    delegating = run.status == "suspended" and (run.state or {}).get("facts", {}).keys() & {"batch", "wave"}
    return replace(run, status="running") if delegating and not any(waiting(engine, run).values()) else run


def whole(engine: Engine, run: Run) -> wire.Run:
    result = history.result_of(engine, run)
    cause = failure(result) if run.status == "failed" else None
    return wire.Run.model_validate(
        summary(run)
        | waiting(engine, run)
        | {
            "output": result.get("output"),
            "failure": cause,
            "delegations": _delegations(run),
            "answer_rejections": _rejections(engine, run),
        }
    )


def failure(result: Json) -> Json:
    cause: Json = result.get("failure", _LOST)
    return cause


def waiting(engine: Engine, run: Run) -> Json:
    def open_waits(type: str) -> list[waits.Wait]:
        return waits.oldest_open(engine, type, tenant=None, run_id=run.id, after=("", 0), limit=MAX_LISTED_APPROVALS)

    types = {"approvals": ADOPTION if run.purpose == "refine" else APPROVAL, "deferred": RESULT}
    return {name: [] if run.ended_at else approvals(engine, open_waits(type)) for name, type in types.items()}


def message_page(messages: list[Json], cursor: int, limit: int, last: int | None) -> wire.MessagePage:
    if last:
        return wire.MessagePage(messages=fitting(messages[: -last - 1 : -1])[::-1], next_cursor=None)
    page = fitting(messages[cursor : cursor + limit])
    end = cursor + len(page)
    return wire.MessagePage(messages=page, next_cursor=str(end) if end < len(messages) else None)


def approvals(engine: Engine, open_waits: list[waits.Wait]) -> list[wire.Approval]:
    return fitting(as_approval(wait, engine.codec.decode(wait.run_id, wait.question)) for wait in open_waits)


def event(engine: Engine, run: Run, stored: StoredEvent, cursor: str) -> wire.Event:
    fields: Json = {name: value for name, value in stored.data.items() if name in _PUBLIC}
    if "limits" in stored.data:
        limits = Limits.model_validate(stored.data["limits"]).without_defaults()
        fields["limits"] = {name: value for name, value in limits.items() if name in Bounds.model_fields}
    if stored.payload and (shown := _SHOWN.get(stored.type)):
        payload = engine.codec.decode(run.id, stored.payload)
        fields |= {name: payload[name] for name in shown if name in payload}
    if stored.type == "answer_accepted":
        fields["output"] = history.event_at(engine, run.id, stored.data["answer"])[1]["output"]
    if stored.payload and "reply_at" in stored.data and "unchecked" not in stored.data:
        fields["text"] = reply_text(stored, engine.codec.decode(run.id, stored.payload))
    own: Json = {"run_id": run.id, "thread_id": run.thread_id, "sequence": stored.sequence, "type": stored.type}
    return wire.Event(**fields | own, at=stored.at, cursor=cursor)
