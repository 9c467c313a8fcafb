"""Retry one run, or all that match."""

from outlast import wire
from outlast.api import views
from outlast.api.problems import Reply, reply
from outlast.api.resolver import app, request
from outlast.api.starting import IdempotencyKey, started_once
from outlast.engine import audit, history, runs
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun
from outlast.features.retries.flow import RETRIES
from outlast.features.retries.starting import SQL, RetryAll, RetryRun, retry


@app.endpoint("POST /v1/runs/<run_id>/retry", "caller", wire.Run, status=201, if_no_body=b"{}")
def retry_run(run_id: str, bounds: RetryRun) -> Reply:
    """Go on from the step at which a run failed or was stopped, in a new run on its thread"""
    return reply(views.whole(request.engine, retry(request.conversation(run_id, or_function=True), bounds)), 201)


@app.endpoint("POST /v1/retries", "operator", wire.Retries, status=202)
def retry_all(wanted: RetryAll, idempotency_key: IdempotencyKey = None) -> Reply:
    """Retry all the runs that match, at a steady pace"""
    engine, tenant, by = request.engine, request.tenant(wanted.tenant), request.key.id
    count = b"SELECT count(*) FROM (" + SQL["matching"] + b") AS matching"
    matched = engine.database.all(count, **wanted.matching(tenant, engine.now()), after=0, limit=None)[0]["count"]
    if wanted.dry_run:
        return reply(wire.Retries(id=None, status="counted", matched=matched), 202)

    def plan() -> NewRun:
        audit.record(engine.database, by, "retries_started", tenant, kind=wanted.kind, matched=matched)
        data, task = {"by": by, "matched": matched}, wanted.model_dump(mode="json", exclude_unset=True)
        return NewRun(RETRIES.name, wanted.kind or "", tenant, data, task, purpose=RETRIES.name)

    return reply(_progress(started_once(plan, tenant, idempotency_key, wanted, RETRIES.name)), 202)


@app.endpoint("GET /v1/retries/<id>", "operator", wire.Retries)
def get_retries(id: str) -> Reply:
    """Learn how far a retry of all that match has got"""
    return reply(_progress(request.any_run(id, RETRIES.name)))


@app.endpoint("POST /v1/retries/<id>/cancel", "operator", wire.Retries)
def cancel_retries(id: str) -> Reply:
    """Start no more of them; those that have started go on"""
    return reply(_progress(runs.cancel(request.engine, request.any_run(id, RETRIES.name), request.key.id)))


def _progress(run: Run) -> wire.Retries:
    started = history.one(request.engine, run.id, 1)
    return wire.Retries.model_validate({**(run.state or {}), **started.data, "id": run.id, "status": run.status})
