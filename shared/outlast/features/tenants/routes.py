"""Limit tenants, and read the audit log."""

from pydantic import Field

from outlast import wire
from outlast.api.bodies import Body
from outlast.api.hooks import ApiHooks
from outlast.api.paging import Limit, Name, Offset, page_at
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine import audit
from outlast.engine.database import Row, Session
from outlast.features.tenants.erasure import SQL
from outlast.loop.limits import Count
from outlast.loop.names import Plain


class SetLimits(Body):
    tenant: Plain | None = Field(None, description="Without one, for each tenant that has none of its own.")
    open_runs: Count | None = None
    starts_per_minute: int | None = Field(None, ge=1, le=100_000)
    retention_days: int | None = Field(None, ge=1, le=36_500)


class TenantsApi(ApiHooks):
    def admit(self, session: Session, tenant: str | None, adding: int, starts: int) -> None:
        if not (refusal := tenant and session.one(SQL["admit"], tenant=tenant, adding=adding, starts=starts)):
            return
        if refusal["reason"] == "erasing":
            raise Problem(409, "tenant_being_erased", f"The tenant {tenant} is being erased.")
        code = "too_many_runs" if refusal["reason"] == "open_runs" else "too_many_starts"
        detail = f"The tenant {tenant} is at its limit: `{refusal['reason']}` is {refusal['most']}."
        raise Problem(429, code, detail, refusal["seconds"])

    def room(self, tenant: str | None) -> int | None:
        row = request.engine.database.one(SQL["room"], tenant=tenant) if tenant else None
        return int(row["room"]) if row else None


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
