"""Limit tenants, and read the audit log."""

from outlast import wire
from outlast.api.bodies import SetLimits
from outlast.api.paging import Limit, Name, Offset, page_at
from outlast.api.problems import Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.database import Row, Session
from outlast.tenants import audit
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


@app.endpoint("GET /v1/audit", "operator", wire.AuditPage)
def list_audit(tenant: Name = None, action: Name = None, cursor: Offset = 0, limit: Limit = 500) -> Reply:
    """Read the audit log, newest first"""
    rows, more = page_at(
        request.engine.database, SQL["audit_entries"], cursor, limit, tenant=request.tenant(tenant), action=action
    )
    return reply(wire.AuditPage.model_validate({"audit": rows, "next_cursor": more and str(rows[-1]["id"])}))
