"""The list of runs, and a run's page."""

from collections import defaultdict
from typing import get_args

from outlast.client.connection import run_path
from outlast.console.approvals import with_what_came_before
from outlast.console.timeline import timeline_of
from outlast.console.visit import Visit, redirect, route
from outlast.engine.workflow import Json
from outlast.loop.state import OF_AN_AGENT
from outlast.wire import EventPage, MessagePage, RunPage, RunSummary, Status
from outlast.wire.mesh import TreePage

EVENTS_A_PAGE = 200  # as the API gives them


def live_text_of(visit: Visit, run: RunSummary) -> Json | None:
    if run.ended_at:
        return None
    link = visit.api.events_link(run.run_id).removeprefix("http://api")
    return {"run_id": run.run_id, "href": f"{link}&after={run.last_sequence}"}


@route("GET /runs")
def list_runs(visit: Visit) -> Json:
    page = visit.get(RunPage, "/v1/runs", "kind", "status", "tenant", "thread_id", "purpose", "cursor")
    return visit.show("runs", page=page, kinds=visit.api.kinds(), statuses=get_args(Status), poll=10)


@route("GET /runs/*")
def show_run(visit: Visit, run_id: str) -> Json:
    run, path = visit.api.get(run_id), run_path(run_id)
    tree, children = visit.get(TreePage, path + "/tree", limit=100), defaultdict(list)
    for node in tree.tree:
        children[node.parent_run_id].append(node)
    if visit.query.get("view") == "conversation":
        history: Json = {"messages": visit.get(MessagePage, path + "/messages", "cursor", limit=100)}
    else:
        history = _timeline(visit, run)
    return visit.show(
        "run",
        run=run,
        waiting=with_what_came_before(visit, run.approvals, but=run_id),
        children=dict(children),
        more_children=tree.next_cursor,
        converses=run.purpose in OF_AN_AGENT,
        live=live_text_of(visit, run),
        poll={"running": 1, "suspended": 5}.get(run.status),
        **history,
    )


def _timeline(visit: Visit, run: RunSummary) -> Json:
    latest = max(0, run.last_sequence - EVENTS_A_PAGE)
    events = visit.get(EventPage, run_path(run.run_id) + "/events", after=visit.query.get("after", latest)).events
    first, last = (events[0].sequence, events[-1].sequence) if events else (run.last_sequence + 1, run.last_sequence)
    pages = {"First": 0, "Earlier": max(0, first - 1 - EVENTS_A_PAGE)} if first > 1 else {}
    pages |= {"Later": last, "Latest": latest} if last < run.last_sequence else {}
    return {"timeline": timeline_of(events), "pages": pages}


@route("POST /runs/*/steer")
def steer(visit: Visit, run_id: str) -> Json:
    visit.api.steer(run_id, visit.form.get("input", ""))
    return redirect(f"/console/runs/{run_id}")


@route("POST /runs/*/cancel")
def cancel(visit: Visit, run_id: str) -> Json:
    visit.api.cancel(run_id)
    return redirect(f"/console/runs/{run_id}")


@route("POST /runs/*/fork")
def fork(visit: Visit, run_id: str) -> Json:
    form = visit.form
    forked = visit.api.fork(
        run_id, form.get("input"), turn=visit.number("turn"), read_only="read_only" in form or None, stream=True
    )
    return redirect(f"/console/runs/{forked.run_id}")
