"""The list of runs, and a run's page."""

from collections import defaultdict
from typing import get_args

from outlast.client.connection import run_path
from outlast.console.approvals import with_recent_messages
from outlast.console.request import Request, redirect, route
from outlast.console.timeline import timeline_of
from outlast.engine.workflow import Json
from outlast.loop.state import OF_AN_AGENT
from outlast.wire import EventPage, MessagePage, RunPage, RunSummary, Status
from outlast.wire.mesh import TreePage

EVENTS_PER_PAGE = 200  # as the API gives them


def live_text_of(request: Request, run: RunSummary) -> Json | None:
    if run.ended_at:
        return None
    link = request.api.events_link(run.run_id).removeprefix("http://api")
    return {"run_id": run.run_id, "href": f"{link}&after={run.last_sequence}"}


@route("GET /runs")
def list_runs(request: Request) -> Json:
    page = request.get(RunPage, "/v1/runs", "kind", "status", "tenant", "thread_id", "purpose", "cursor")
    return request.render("runs", page=page, kinds=request.api.kinds(), statuses=get_args(Status), poll=10)


@route("GET /runs/*")
def show_run(request: Request, run_id: str) -> Json:
    run, path = request.api.get(run_id), run_path(run_id)
    tree, children = request.get(TreePage, path + "/tree", limit=100), defaultdict(list)
    for node in tree.tree:
        children[node.parent_run_id].append(node)
    if request.query.get("view") == "conversation":
        history: Json = {"messages": request.get(MessagePage, path + "/messages", "cursor", limit=100)}
    else:
        history = _timeline(request, run)
    return request.render(
        "run",
        run=run,
        waiting=with_recent_messages(request, run.approvals, shown_run=run_id),
        children=dict(children),
        more_children=tree.next_cursor,
        has_conversation=run.purpose in OF_AN_AGENT and not run.is_function,
        live=live_text_of(request, run),
        poll={"running": 1, "suspended": 5}.get(run.status),
        **history,
    )


def _timeline(request: Request, run: RunSummary) -> Json:
    latest = max(0, run.last_sequence - EVENTS_PER_PAGE)
    events = request.get(EventPage, run_path(run.run_id) + "/events", after=request.query.get("after", latest)).events
    first, last = (events[0].sequence, events[-1].sequence) if events else (run.last_sequence + 1, run.last_sequence)
    pages = {"First": 0, "Earlier": max(0, first - 1 - EVENTS_PER_PAGE)} if first > 1 else {}
    pages |= {"Later": last, "Latest": latest} if last < run.last_sequence else {}
    return {"timeline": timeline_of(events), "pages": pages}


@route("POST /runs/*/steer")
def steer(request: Request, run_id: str) -> Json:
    request.api.steer(run_id, request.form.get("input", ""))
    return redirect(f"/console/runs/{run_id}")


@route("POST /runs/*/cancel")
def cancel(request: Request, run_id: str) -> Json:
    request.api.cancel(run_id)
    return redirect(f"/console/runs/{run_id}")


@route("POST /runs/*/fork")
def fork(request: Request, run_id: str) -> Json:
    turn, read_only = request.form_int("turn"), True if "read_only" in request.form else None
    forked = request.api.fork(run_id, request.form.get("input"), turn=turn, read_only=read_only, stream=True)
    return redirect(f"/console/runs/{forked.run_id}")
