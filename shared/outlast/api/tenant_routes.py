"""Limit tenants, erase runs and tenants, and read the audit log."""

from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Query

from outlast import wire
from outlast.api.bodies import SetLimits
from outlast.api.paging import Limit, Name, Offset, page_at
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.database import Row, Session
from outlast.tenants import audit, erasure
from outlast.tenants.sql import SQL


@app.endpoint("GET /v1/limits", "reader", wire.LimitsPage)
def list_limits(tenant: Name = None, cursor: Offset = 0, limit: Limit = 500) -> Reply:
    """List the default limits and each tenant's own"""
    rows, next_cursor = page_at(request.engine.database, SQL["limits"], cursor, limit, tenant=request.tenant(tenant))
    return reply(wire.LimitsPage.model_validate({"limits": rows, "next_cursor": next_cursor}))


@app.endpoint("PATCH /v1/limits", "operator", wire.TenantLimits, all_tenants=True)
def set_limits(wanted: SetLimits) -> Reply:
    """Change the limits that are given; null removes one"""
    by = request.key.id

    def change(session: Session) -> Row:
        [old] = session.all(SQL["lock_limits"], tenant=wanted.tenant)
        if (new := old | wanted.model_dump(exclude_unset=True)) != old:
            session.all(SQL["set_limits"], **new)
            audit.record(session, by, "limits_set", **new)
        return new

    return reply(wire.TenantLimits(**request.engine.database.transaction(change)))


@app.endpoint("DELETE /v1/runs/<run_id>", "operator", wire.Erasure, status=202)
def erase_run(
    run_id: str, copies: Annotated[bool, Query(description="Also its forks and the later runs of its thread.")] = False
) -> Reply:
    """Erase a run, whether or not it has ended"""
    database = request.engine.database
    if not _is_ours(erasure.find(database, run_id=run_id)):
        erasure.erase_run(database, request.run(run_id), request.key.id, with_copies=copies)
    return _report(erasure.find(database, run_id=run_id), 202)


@app.endpoint("DELETE /v1/tenants/<tenant>", "operator", wire.Erasure, status=202, all_tenants=True)
def erase_tenant(tenant: str) -> Reply:
    """Erase a tenant's runs, keys, budgets and limits"""
    database = request.engine.database
    return _report(erasure.find(database, id=erasure.erase_tenant(database, tenant, request.key.id)), 202)


@app.endpoint("GET /v1/erasures/<erasure_id>", "operator", wire.Erasure)
def get_erasure(erasure_id: str) -> Reply:
    """Read an erasure's report"""
    return _report(erasure.find(request.engine.database, id=erasure_id), 200)


@app.endpoint("GET /v1/audit", "operator", wire.AuditPage)
def list_audit(tenant: Name = None, action: Name = None, cursor: Offset = 0, limit: Limit = 500) -> Reply:
    """Read the audit log, newest first"""
    rows, more = page_at(
        request.engine.database, SQL["audit_entries"], cursor, limit, tenant=request.tenant(tenant), action=action
    )
    return reply(wire.AuditPage.model_validate({"audit": rows, "next_cursor": more and str(rows[-1]["id"])}))


def _is_ours(found: Row | None) -> bool:
    return found is not None and request.key.tenant in (None, found["tenant"])


def _report(found: Row | None, status: int) -> Reply:
    if not (found and _is_ours(found)):
        raise Problem(404, "erasure_not_found", "There is no such erasure.")
    stage = "swept" if found["swept"] else "erased" if found["erased_at"] else "erasing"
    report = wire.Erasure.model_validate(found | {"status": stage, "href": f"/v1/erasures/{found['id']}"})
    answer = reply(report, status)
    answer.headers["Location"] = report.href
    return answer
