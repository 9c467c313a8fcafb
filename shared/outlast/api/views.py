"""Rows as the API shows them."""

from dataclasses import replace
from datetime import timedelta

from outlast import wire
from outlast.api.hooks import api_hooks
from outlast.api.paging import fitting
from outlast.engine import history, waits
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop.approvals import as_approval
from outlast.loop.feature import features
from outlast.loop.limits import Bounds, Limits
from outlast.loop.state import APPROVAL, RESULT
from outlast.loop.stored import LoopFacts, facts_in
from outlast.loop.transcript import reply_text

MAX_LISTED_APPROVALS = 500
_LOST = {"code": "worker_lost", "message": "The worker was lost in every attempt at a model call, or at a function."}

# What an event shows of its payload. Nothing else leaves: a payload may hold a link's token.
_SHOWN = {
    "approval_requested": ("tool", "arguments", "metadata", "reason", "groups", "not_starter"),
    "result_requested": ("tool", "arguments", "metadata", "is_client_tool"),
    "turn_postponed": ("failure",),
    "wait_answered": ("arguments", "reason", "key_name", "on_behalf_of"),
    "steered": ("input",),
    "turn_failed": ("failure",),
    "tool_failed": ("failure",),
    "tool_postponed": ("failure",),
}
# And of its data. The rest is the engine's own, and free to change.
_PUBLIC = {
    *("attempt", "by", "bytes", "child", "decision", "forked_from", "id", "outcome", "position", "repeats", "signal"),
    *("late", "repairs", "retry_of", "withheld"),
    *("retry_after", "status", "stop", "task", "timeout", "tool", "usage", "waiting_for"),
    *(name for feature in features() for name in feature.event_fields),
}


def summary(run: Run) -> Json:
    state = run.state or {}
    usage = state.get("usage", {})
    return {
        "run_id": run.id,
        "thread_id": run.thread_id,
        "trace_id": run.trace_id,
        "parent_run_id": run.parent,
        "retry_of": LoopFacts.of(facts_in(state)).retry_of,
        "kind": run.kind,
        "purpose": run.purpose,
        "is_function": LoopFacts.of(facts_in(state)).is_function,
        "tenant": run.tenant,
        "tags": LoopFacts.of(facts_in(state)).tags,
        "status": run.status,
        "stop": run.stop,
        "usage": usage,
        "cost_usd_micros": usage.get("cost_usd_micros"),
        "unpriced": state.get("unpriced", 0),
        "rounds": state.get("rounds", 0),
        "flow_labels": state.get("labels", []),
        "resets": state.get("resets", 0),
        "tool_calls": state.get("tool_calls", 0),
        "last_sequence": run.sequence,
        "stalled": run.stalled_at is not None,
        "created_at": run.created_at,
        "ended_at": run.ended_at,
        **{name: value for hooks in api_hooks() for name, value in hooks.summary(run).items()},
    }


def as_it_stands(engine: Engine, run: Run) -> Run:
    """A child that was waiting may have had its answer, which those above it have yet to hear of."""
    answered = run.status == "suspended" and not any(open_waits_of(engine, run).values())
    return replace(run, status="running") if answered else run


def begun(engine: Engine, run: Run) -> Run:
    """With what its first event says, if that has yet to be decided on."""
    if run.state is not None:
        return run
    first = history.start_of(engine, run.id)
    return replace(run, state={name: first[name] for name in ("facts", "labels") if name in first})


def whole(engine: Engine, run: Run) -> wire.Run:
    run = begun(engine, run)
    result = history.result_of(engine, run)
    details = {name: value for hooks in api_hooks() for name, value in hooks.details(run).items()}
    details |= {"output": result.get("output"), "failure": failure(result) if run.status == "failed" else None}
    details |= {"output_type": result.get("output_type"), "waiting": waiting(engine, run)}
    return wire.Run.model_validate(summary(run) | open_waits_of(engine, run) | details)


def waiting(engine: Engine, run: Run) -> wire.Waiting | None:
    if run.ended_at or not (wait := (run.state or {}).get("waiting")):
        return None
    (first, _), (last, payload) = (history.event_at(engine, run.id, wait[end]) for end in ("first", "last"))
    cause, retry_at = payload.get("failure", {}).get("message"), last.at + timedelta(seconds=last.data["retry_after"])
    return wire.Waiting(reason=wait["reason"], cause=cause, since=first.at, retry_at=retry_at)


def failure(result: Json) -> Json:
    cause: Json = result.get("failure", _LOST)
    return cause


def open_waits_of(engine: Engine, run: Run) -> Json:
    def open_waits(type: str) -> list[waits.Wait]:
        return waits.oldest_open(engine, type, tenant=None, run_id=run.id, after=("", 0), limit=MAX_LISTED_APPROVALS)

    other = next(filter(None, (hooks.approval_type(run) for hooks in api_hooks())), None)
    types = {"approvals": other or APPROVAL, "deferred": RESULT}
    return {name: [] if run.ended_at else approvals(engine, open_waits(type)) for name, type in types.items()}


def message_page(messages: list[Json], cursor: int, limit: int, last: int | None) -> wire.MessagePage:
    if last:
        return wire.MessagePage(messages=fitting(messages[: -last - 1 : -1])[::-1], next_cursor=None)
    page = fitting(messages[cursor : cursor + limit])
    end = cursor + len(page)
    return wire.MessagePage(messages=page, next_cursor=str(end) if end < len(messages) else None)


def approvals(engine: Engine, open_waits: list[waits.Wait]) -> list[wire.Approval]:
    return fitting(as_approval(wait, engine.codec.decode(wait.run_id, wait.question)) for wait in open_waits)


def event(
    engine: Engine, run: Run, stored: StoredEvent, cursor: str, more: Json, *, for_an_operator: bool
) -> wire.Event:
    fields: Json = {name: value for name, value in stored.data.items() if name in _PUBLIC}
    if "limits" in stored.data:
        limits = Limits.model_validate(stored.data["limits"]).without_defaults()
        fields["limits"] = {name: value for name, value in limits.items() if name in Bounds.model_fields}
    tables = (_SHOWN, *(hooks.shown for hooks in api_hooks()))
    shown = [name for table in tables for name in table.get(stored.type, ())]
    shown += ["traceback"] if for_an_operator and "raised" in stored.data else []
    if stored.payload and shown:
        payload = engine.codec.decode(run.id, stored.payload)
        fields |= {name: payload[name] for name in shown if name in payload}
    if stored.payload and "names_its_tool" in stored.data:
        fields["tool"] = engine.codec.decode(run.id, stored.payload)["parts"][0]["tool_name"]
    for hooks in api_hooks():
        fields |= hooks.event(run, stored)
    if stored.payload and "reply_at" in stored.data and "unchecked" not in stored.data:
        fields["text"] = reply_text(stored, engine.codec.decode(run.id, stored.payload))
    own: Json = {"run_id": run.id, "thread_id": run.thread_id, "sequence": stored.sequence, "type": stored.type}
    return wire.Event(**fields | more | own, at=stored.at, cursor=cursor)
