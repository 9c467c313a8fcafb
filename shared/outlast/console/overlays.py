"""A kind's overlays: their versions, how they differ, and what was decided about them."""

import difflib

from outlast.api.problems import Problem
from outlast.console.approvals import APPROVALS_PER_PAGE
from outlast.console.request import Request, redirect, route
from outlast.engine.workflow import Json
from outlast.pages import pretty
from outlast.wire import RunPage
from outlast.wire.kinds import VersionPage


@route("GET /overlays")
def first_kind(request: Request) -> Json:
    if not (kinds := request.api.kinds()):
        raise Problem(404, "kind_not_found", "No agent is deployed.")
    return redirect(f"/console/overlays/{kinds[0]}")


@route("GET /overlays/*")
def show_overlays(request: Request, kind: str) -> Json:
    api = request.api
    profile = api.profile(kind)
    page = request.get(VersionPage, f"/v1/kinds/{kind}/profile/versions", "cursor", limit=20)
    chosen = request.query.get("version") or next((version.version for version in page.versions), None)
    baseline = profile.previous if chosen == profile.active else profile.active
    diff = api.diff_versions(kind, baseline, chosen) if chosen else None
    awaiting = [version.awaiting_run_id for version in page.versions if version.awaiting_run_id][:APPROVALS_PER_PAGE]
    return request.render(
        "overlays",
        kind=kind,
        kinds=api.kinds(),
        profile=profile,
        page=page,
        diff=diff,
        changes={part: _diff_lines(change) for part, change in diff.changes.items()} if diff else {},
        waiting=[(approval, []) for run_id in awaiting for approval in api.get(run_id).approvals],
        refinements=request.get(RunPage, "/v1/runs", kind=kind, purpose="refine", limit=10).runs,
    )


def _diff_lines(change: Json) -> list[str]:
    before, after = ("" if value is None else pretty(value) for value in (change["from"], change["to"]))
    return [*difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")][3:]


@route("POST /overlays/*/activate")
def activate(request: Request, kind: str) -> Json:
    request.api.activate(kind, request.form.get("version", ""), expected_active=request.form.get("expected"))
    return redirect(f"/console/overlays/{kind}")


@route("POST /overlays/*/rollback")
def roll_back(request: Request, kind: str) -> Json:
    request.api.rollback(kind, expected_moves=request.form_int("moves"))
    return redirect(f"/console/overlays/{kind}")
