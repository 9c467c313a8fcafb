"""Read a run's tree, and budget and pause meshes."""

import time
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from outlast.api import views
from outlast.api.admission import manifest
from outlast.api.bodies import Body
from outlast.api.paging import Limit, Name, Position, page_at
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine import audit
from outlast.engine.change import LockedChange
from outlast.engine.database import Session, load_queries
from outlast.engine.rows import Run
from outlast.features.agents.directory import SQL as AGENT_SQL
from outlast.features.agents.directory import MeshPaused, lift_pauses, tell, unpark
from outlast.features.mesh import meshes_in
from outlast.loop.limits import Amount
from outlast.wire import mesh as wire

SQL = load_queries("outlast.features.mesh")
SECONDS_A_REQUEST, AGENTS_A_QUERY = 20, 500


class SetMeshBudget(Body):
    per: Literal["day", "month"] | Annotated[int, Field(ge=1, le=366 * 86_400)] = Field(description="Or seconds.")
    tokens: Amount | None = None
    cost_usd_micros: Amount | None = None


class PauseMesh(Body):
    reason: str | None = Field(None, max_length=2000)


@app.endpoint("GET /v1/runs/<run_id>/tree", "reader", wire.TreePage)
def get_tree(run_id: str, cursor: Position = 0, limit: Limit = 500) -> Reply:
    """List a run and all below it, in order of starting, with what each spent itself"""
    rows, more = page_at(request.engine.database, SQL["tree"], cursor, limit, run_id=request.run(run_id).id)
    return reply(
        wire.TreePage.model_validate({"tree": [row | views.summary(Run.of(row)) for row in rows], "next_cursor": more})
    )


@app.endpoint("GET /v1/meshes", "operator", wire.MeshPage, all_tenants=True)
def list_meshes() -> Reply:
    """List the deployed meshes, with their budgets"""
    return reply(wire.MeshPage(meshes=_meshes(), next_cursor=None))


@app.endpoint("PUT /v1/meshes/<mesh>/budget", "operator", wire.Mesh, all_tenants=True)
def set_mesh_budget(mesh: str, budget: SetMeshBudget) -> Reply:
    """Set a mesh's budget, and let its parked agents try again; one with no cap is removed"""
    kinds, fields, by = _kinds(mesh), {**dict(budget), "mesh": mesh, "per": str(budget.per)}, request.key.id

    def change(session: Session) -> None:
        removes = budget.tokens is None and budget.cost_usd_micros is None
        for statement in ("lock_mesh", "remove_budget" if removes else "set_budget", "recount_budget"):
            session.all(SQL[statement], **fields)
        audit.record(session, by, "mesh_budget_set", None, **fields)

    request.engine.database.transaction(change)
    unpark(request.engine, by, kinds=kinds)
    return reply(next(each for each in _meshes() if each.mesh == mesh))


@app.endpoint("POST /v1/meshes/<mesh>/pause", "operator", wire.MeshChange)
def pause_mesh(mesh: str, pause: PauseMesh, tenant: Name = None) -> Reply:
    """Interrupt and pause every agent of a mesh"""
    return _audited(mesh, "mesh_paused", tenant, "halted", pause.reason)


@app.endpoint("POST /v1/meshes/<mesh>/resume", "operator", wire.MeshChange)
def resume_mesh(mesh: str, tenant: Name = None) -> Reply:
    """Resume every paused agent of a mesh"""
    return _audited(mesh, "mesh_resumed", tenant, "resumed", None)


def _meshes() -> list[wire.Mesh]:
    budgets = {row["mesh"]: row for row in request.engine.database.all(SQL["budgets"])}
    return [
        wire.Mesh.model_validate({"mesh": mesh, "kinds": kinds, "budget": budgets.get(mesh)})
        for mesh, kinds in meshes_in(manifest().kinds).items()
    ]


def _kinds(mesh: str) -> list[str]:
    if not (kinds := meshes_in(manifest().kinds).get(mesh)):
        raise Problem(404, "mesh_not_found", f"No deployed agent is in a mesh named {mesh}.")
    return kinds


def _audited(mesh: str, action: str, named: str | None, event: str, reason: str | None) -> Reply:
    kinds, tenant, by = _kinds(mesh), request.tenant(named), request.key.id
    reach = {"mesh": mesh, "kinds": kinds, "tenant": tenant, "by_tenant": request.key.tenant is not None}

    def put_in_force(session: Session) -> bool:
        if event == "resumed" and session.one(SQL["paused_from_above"], **reach):
            raise MeshPaused
        audit.record(session, by, action, tenant, mesh=mesh)
        return bool(session.all(SQL["resume" if event == "resumed" else "pause"], **reach))

    lifted = request.engine.database.transaction(put_in_force)  # first, since telling the agents is many commits
    agents, finished = _tell_members({"kinds": kinds, "tenant": tenant, "lifted": lifted}, event, reason)
    return reply(wire.MeshChange(mesh=mesh, action=action, by=by, reason=reason, agents=agents, finished=finished))


def _tell_members(members: dict[str, object], event: str, reason: str | None) -> tuple[int, bool]:
    """How many were told, and whether that was all of them."""
    engine, deadline, told = request.engine, time.monotonic() + SECONDS_A_REQUEST, set[str]()

    def apply(payload: bytes | None, locked: LockedChange) -> None:
        locked.session.all(AGENT_SQL["set_pause_reason"], run_id=locked.run.id, payload=payload)
        if event == "resumed":
            lift_pauses(locked.session, locked.run.id, request.key)
        tell(locked, event, by=request.key.id)

    filters = {**members, "event": event, "limit": AGENTS_A_QUERY}
    while rows := engine.database.all(SQL["members_to_tell"], **filters, told=[*told]):
        for id in (row["run_id"] for row in rows):
            with suppress(LookupError):  # it was erased meanwhile
                engine.change(id, partial(apply, engine.codec.encode(id, reason) if reason else None))
            told.add(id)
            if time.monotonic() > deadline:
                return len(told), False
    return len(told), True
