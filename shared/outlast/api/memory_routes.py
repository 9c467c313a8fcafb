"""Read and forget memory, and start the passes that consolidate episodes."""

from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Query

from outlast.agents import firings
from outlast.agents.directory import SQL
from outlast.api import views
from outlast.api.admission import manifest
from outlast.api.agent_views import agent_at
from outlast.api.bodies import SCOPE
from outlast.api.paging import Limit, Name, Position, fitting, page_at
from outlast.api.problems import Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.database import Row, Session
from outlast.memory import entries, store
from outlast.tenants import audit
from outlast.tenants.sql import SQL as TENANT_SQL
from outlast.wire import Run
from outlast.wire import agents as wire

ScopeName = Annotated[str, Query(pattern=SCOPE, description="A named agent's is `agent:<kind>/<name>`.")]


@app.endpoint("GET /v1/memory", "reader", wire.Memory)
def get_memory(scope: ScopeName, tenant: Name = None) -> Reply:
    """Read a scope's entries"""
    stored = store.find(request.engine, wanted := store.Scope(request.tenant(tenant), scope))
    return reply(wire.Memory(**vars(wanted), blocks=entries.texts(stored.blocks) if stored else {}))


@app.endpoint("DELETE /v1/memory", "caller", wire.Memory)
def forget_memory(scope: ScopeName, tenant: Name = None) -> Reply:
    """Delete a scope's entries and episodes"""
    owner, by = request.tenant(tenant), request.key.id

    def forget(session: Session) -> None:
        session.all(TENANT_SQL["forget_memory"], tenant=owner, scope=scope, id=None)
        audit.record(session, by, "memory_forgotten", owner)

    request.engine.database.transaction(forget)
    return reply(wire.Memory(scope=scope, tenant=owner, blocks={}))


@app.endpoint("GET /v1/episodes", "reader", wire.EpisodePage)
def list_episodes(scope: ScopeName, tenant: Name = None, cursor: Position = 0, limit: Limit = 200) -> Reply:
    """List a scope's episodes, oldest first"""
    stored = store.find(request.engine, store.Scope(request.tenant(tenant), scope))
    rows = store.episodes(request.engine, stored, limit + 1, after=cursor) if stored else []
    page = fitting(wire.Episode.model_validate(row) for row in rows[:limit])
    return reply(wire.EpisodePage(episodes=page, next_cursor=str(cursor + len(page)) if rows[len(page) :] else None))


@app.endpoint("POST /v1/agents/<kind>/<name>/passes", "caller", Run, status=202)
def start_pass(kind: str, name: str, tenant: Name = None) -> Reply:
    """Consolidate an agent's episodes, unless a pass is already doing that"""
    run_id, _ = firings.start_pass(request.engine, agent_at(kind, name, tenant).id, request.key.id)
    return reply(views.whole(request.engine, request.run(run_id)), 202)


@app.endpoint("POST /v1/consolidations", "operator", wire.Consolidation, status=201)
def consolidate(tenant: Name = None) -> Reply:
    """Start the passes that the schedule would"""
    id = firings.fire(request.engine, manifest(), request.key.id, request.tenant(tenant))
    [row] = request.engine.database.all(SQL["firings"], id=id, tenant=None, after=0, limit=1)
    return reply(_report(row), 201)


@app.endpoint("GET /v1/consolidations", "reader", wire.ConsolidationPage)
def list_consolidations(tenant: Name = None, cursor: Position = 0, limit: Limit = 20) -> Reply:
    """List the last 30 days' firings, newest first"""
    database, most = request.engine.database, min(limit, 20)  # each may have 256 passes
    rows, more = page_at(database, SQL["firings"], cursor, most, id=None, tenant=request.tenant(tenant))
    return reply(wire.ConsolidationPage(consolidations=[_report(row) for row in rows], next_cursor=more))


def _report(row: Row) -> wire.Consolidation:
    return wire.Consolidation.model_validate(row | row["counts"] | {"passes": row["rows"]})
