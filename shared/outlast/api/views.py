"""Rows as the API shows them."""

from outlast import wire
from outlast.api.paging import fitting
from outlast.engine import history, waits
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop.approvals import as_approval
from outlast.loop.state import APPROVAL, RESULT

MAX_LISTED_APPROVALS = 500
_LOST = {"code": "worker_lost", "message": "The worker was lost in every attempt at a model call."}

# What an event shows of its payload. Nothing else leaves: a payload may hold a link's token.
_SHOWN = {
    "approval_requested": ("tool", "arguments"),
    "result_requested": ("tool", "arguments"),
    "wait_answered": ("arguments", "reason"),
    "steered": ("input",),
    "turn_failed": ("failure",),
    "tool_failed": ("failure",),
}
_INTERNAL = ("digest", "room", "calls", "final", "request", "reply_at", "forecast")


def summary(run: Run) -> Json:
    state = run.state or {}
    usage = state.get("usage", {})
    return {
        "run_id": run.id,
        "thread_id": run.thread_id,
        "trace_id": run.trace_id,
        "kind": run.kind,
        "tenant": run.tenant,
        "status": run.status,
        "stop": run.stop,
        "usage": usage,
        "cost_usd_micros": usage.get("cost_usd_micros"),
        "unpriced": state.get("unpriced", 0),
        "rounds": state.get("rounds", 0),
        "resets": state.get("resets", 0),
        "tool_calls": state.get("tool_calls", 0),
        "stalled": run.stalled_at is not None,
        "created_at": run.created_at,
        "ended_at": run.ended_at,
    }


def whole(engine: Engine, run: Run) -> wire.Run:
    result = (history.payload_of(engine, run.id, run.result) if run.result else None) or {}

    def waiting(type: str) -> list[wire.Approval]:
        if run.ended_at:
            return []
        return approvals(
            engine,
            waits.oldest_open(engine, type, tenant=None, run_id=run.id, after=("", 0), limit=MAX_LISTED_APPROVALS),
        )

    return wire.Run(
        **summary(run),
        output=result.get("output"),
        failure=result.get("failure", _LOST) if run.status == "failed" else None,
        approvals=waiting(APPROVAL),
        deferred=waiting(RESULT),
    )


def approvals(engine: Engine, open_waits: list[waits.Wait]) -> list[wire.Approval]:
    return fitting(as_approval(wait, engine.codec.decode(wait.run_id, wait.question)) for wait in open_waits)


def event(engine: Engine, run: Run, stored: StoredEvent, cursor: str) -> wire.Event:
    fields = {name: value for name, value in stored.data.items() if name not in _INTERNAL}
    if stored.payload and (shown := _SHOWN.get(stored.type)):
        payload = engine.codec.decode(run.id, stored.payload)
        fields |= {name: payload[name] for name in shown if name in payload}
    if stored.payload and "reply_at" in stored.data:
        entry = engine.codec.decode(run.id, stored.payload)
        replies = entry["messages"][stored.data["reply_at"] - entry["keep"] :][:1]
        fields["text"] = "".join(
            part["content"] for reply in replies for part in reply["parts"] if part["part_kind"] == "text"
        )
    return wire.Event(
        run_id=run.id,
        thread_id=run.thread_id,
        sequence=stored.sequence,
        type=stored.type,
        at=stored.at,
        cursor=cursor,
        **fields,
    )
