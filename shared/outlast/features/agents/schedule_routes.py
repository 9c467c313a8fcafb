"""List heartbeat schedules, and start a tick."""

from outlast import wire
from outlast.api import views
from outlast.api.admission import manifest
from outlast.api.paging import Limit, Name, Position
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.features.agents import directory, schedules
from outlast.features.agents.views import as_time
from outlast.wire.agents import Schedule, SchedulePage


@app.endpoint("GET /v1/schedules", "reader", SchedulePage)
def list_schedules(tenant: Name = None, cursor: Position = 0, limit: Limit = 500) -> Reply:
    """List the deployed heartbeat schedules"""
    deployed = schedules.schedules_in(manifest())
    names = [name for name, each in deployed.items() if request.tenant(tenant) in (None, each.tenant)]
    page = [_shown(schedules.address_of(name, deployed[name])) for name in names[cursor : cursor + limit]]
    return reply(SchedulePage(schedules=page, next_cursor=str(cursor + limit) if names[cursor + limit :] else None))


@app.endpoint("POST /v1/schedules/<name>/ticks", "caller", wire.Run, status=201)
def start_tick(name: str) -> Reply:
    """Start one of a schedule's ticks now"""
    deployed = schedules.schedules_in(manifest())
    if name not in deployed or request.key.tenant not in (None, deployed[name].tenant):
        raise Problem(404, "schedule_not_found", f"There is no schedule {name}.")
    if not (run_id := schedules.start_tick(request.engine, schedules.address_of(name, deployed[name]), request.key.id)):
        raise Problem(409, "tick_running", "This schedule's last tick is still running.")
    return reply(views.whole(request.engine, request.run(run_id)), 201)


def _shown(address: directory.Address) -> Schedule:
    found = directory.find(request.engine, address)
    return Schedule(
        name=address.name,
        kind=address.kind,
        tenant=address.tenant,
        thread_id=found.id if found else None,
        run_id=found.op_id if found else None,
        next_tick_at=as_time(found.state.tick_at) if found and found.state.tick_at else None,
    )
