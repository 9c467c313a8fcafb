"""Whether new work may begin: its kind is deployed, and its tenant is within its limits."""

from outlast.api import store
from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine.database import Session
from outlast.loop.manifest import Kind, Manifest
from outlast.tenants.sql import SQL


def manifest() -> Manifest:
    if not (found := store.read_manifest(request.engine.database)):
        raise Problem(503, "not_deployed", "No manifest has been published yet.")
    return found


def kind_named(name: str) -> Kind:
    kinds = manifest().kinds
    if not (kind := kinds.get(name)):
        known = ", ".join(sorted(kinds)) or "none"
        raise Problem(422, "unknown_kind", f"There is no agent of kind {name[:64]!r}. Deployed: {known}.")
    return kind


def kind_for(name: str, tenant: str | None) -> Kind:
    if not (kind := kind_named(name)).is_for(tenant):
        raise Problem(422, "other_tenant", f"The kind {name!r} is for another tenant.")
    return kind


def deployed_kind(name: str) -> None:
    """For a kind in a path."""
    if name not in manifest().kinds:
        raise Problem(404, "kind_not_found", f"There is no agent of kind {name!r}.")


def admit(tenant: str | None, adding: int, session: Session) -> None:
    """`adding` is 0 if the session has already inserted the run."""
    if not (refusal := tenant and session.one(SQL["admit"], tenant=tenant, adding=adding)):
        return
    if refusal["reason"] == "erasing":
        raise Problem(409, "tenant_being_erased", f"The tenant {tenant} is being erased.")
    code = "too_many_runs" if refusal["reason"] == "open_runs" else "too_many_starts"
    detail = f"The tenant {tenant} is at its limit: `{refusal['reason']}` is {refusal['most']}."
    raise Problem(429, code, detail, refusal["seconds"])
