"""Start the passes that consolidate episodes."""

from functools import partial

from outlast.api import views
from outlast.api.admission import admit, manifest
from outlast.api.paging import Limit, Name, Position, page_at
from outlast.api.problems import Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.database import Row
from outlast.features.agents.views import agent_at
from outlast.features.episodes import firings
from outlast.features.episodes.firings import SQL
from outlast.wire import Run
from outlast.wire import agents as wire


@app.endpoint("POST /v1/agents/<kind>/<name>/passes", "caller", Run, status=202)
def start_pass(kind: str, name: str, tenant: Name = None) -> Reply:
    """Consolidate an agent's episodes, unless a pass is already doing that"""
    agent = agent_at(kind, name, tenant)
    request.engine.database.transaction(partial(admit, agent.run.tenant, 0))
    run_id, _ = firings.start_pass(request.engine, agent.id, request.key.id)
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
