"""Start, read and cancel runs."""

import hashlib
import json
import secrets
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Header, Query

from outlast import wire
from outlast.api import store, views
from outlast.api.bodies import StartRun
from outlast.api.paging import Limit, Name, Wait, fitting, poll
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine import history, runs
from outlast.engine.runs import NewRun
from outlast.engine.workflow import Json
from outlast.loop.flow import AGENT_LOOP
from outlast.loop.limits import Limits, Widens

EVENTS_PER_PAGE = 200
Position = Annotated[int, Query(ge=0, le=2**31 - 1 - EVENTS_PER_PAGE)]


@app.endpoint("POST /v1/runs", "caller", wire.Run, status=201)
def start_run(
    task: StartRun,
    idempotency_key: Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)] = None,
) -> Reply:
    """Start a run"""
    engine, tenant = request.engine, request.tenant(task.tenant)
    key = digest = run = None
    if idempotency_key:
        key, digest = _hash([tenant, idempotency_key]), _hash(task.model_dump(exclude_none=True))
        run = runs.find_by_request(engine, key)
    if run is None:
        data = {"limits": _limits(task), "by": request.key.id, "tenant_declared": tenant != request.key.tenant}
        payload = task.model_dump(include={"input", "system", "history", "session", "context"}, exclude_none=True)
        payload["salt"] = secrets.token_hex(16)
        run = runs.start(engine, NewRun(AGENT_LOOP.name, task.kind, tenant, data, payload, key, digest))
    if run.request_digest != digest:
        raise Problem(422, "idempotency_key_reused", "This Idempotency-Key was used with another body.")
    return reply(views.whole(engine, run), 201)


def _hash(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _limits(task: StartRun) -> Json:
    manifest = store.read_manifest(request.engine.database)
    kinds = manifest.kinds if manifest else {}
    if not (kind := kinds.get(task.kind)):
        known = ", ".join(sorted(kinds)) or "none"
        raise Problem(422, "unknown_kind", f"There is no agent of kind {task.kind[:64]!r}. Deployed: {known}.")
    for name, given, allowed in (
        ("system", task.system, kind.allow_system),
        ("history", task.history, kind.allow_history),
    ):
        if given and not allowed:
            raise Problem(422, "not_allowed", f"`{name}` needs `harness.add(..., allow_{name}=True)` for this agent.")
    try:
        return kind.limits.narrowed(task.model_dump(include=set(Limits.model_fields), exclude_none=True)).model_dump()
    except Widens as error:
        raise Problem(422, "widens_profile", f"{error}.") from None


@app.endpoint("GET /v1/runs", "reader", wire.RunPage)
def list_runs(
    kind: Name = None,
    status: Annotated[wire.Status | None, Query()] = None,
    tenant: Name = None,
    cursor: Name = None,
    limit: Limit = 50,
) -> Reply:
    """List runs, newest first"""
    found = runs.newest(
        request.engine, tenant=request.tenant(tenant), kind=kind, status=status, before=cursor, limit=limit + 1
    )
    page = [wire.RunSummary(**views.summary(run)) for run in found[:limit]]
    return reply(wire.RunPage(runs=page, next_cursor=page[-1].run_id if len(found) > limit else None))


@app.endpoint("GET /v1/runs/<run_id>", "reader", wire.Run)
def get_run(run_id: str, wait: Wait = 0) -> Reply:
    """Read a run, waiting while it is running"""
    run = poll(lambda: request.run(run_id), lambda run: run.status != "running", wait)
    return reply(views.whole(request.engine, run))


@app.endpoint("GET /v1/runs/<run_id>/messages", "reader", wire.MessagePage)
def list_messages(run_id: str, cursor: Position = 0, limit: Limit = 500) -> Reply:
    """Read a run's conversation, in Pydantic AI's JSON"""
    run = request.run(run_id)
    messages = request.services.transcripts.of(run).closed(run)
    page = fitting(messages[cursor : cursor + limit])
    end = cursor + len(page)
    return reply(wire.MessagePage(messages=page, next_cursor=str(end) if end < len(messages) else None))


@app.endpoint("GET /v1/runs/<run_id>/events", "reader", wire.EventPage)
def list_events(run_id: str, after: Position = 0, wait: Wait = 0) -> Reply:
    """Read a run's events, waiting for one if there is none yet"""
    poll(lambda: request.run(run_id), lambda run: run.sequence > after or run.ended_at is not None, wait)
    stored = history.read(request.engine, run_id, after, after + EVENTS_PER_PAGE)
    return reply(wire.EventPage(events=fitting(views.event(request.engine, event) for event in stored)))


@app.endpoint("POST /v1/runs/<run_id>/cancel", "caller", wire.Run)
def cancel_run(run_id: str) -> Reply:
    """Cancel a run; one that has ended stays as it is"""
    run = runs.cancel(request.engine, request.run(run_id).id, by=request.key.id)
    return reply(views.whole(request.engine, run))
