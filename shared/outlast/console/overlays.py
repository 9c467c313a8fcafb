"""A kind's overlays: their versions, how they differ, and what was decided about them."""

import difflib
import json

from outlast.api.problems import Problem
from outlast.console.approvals import A_PAGE
from outlast.console.visit import Visit, redirect, route
from outlast.engine.workflow import Json
from outlast.wire import RunPage
from outlast.wire.kinds import VersionPage


@route("GET /overlays")
def first_kind(visit: Visit) -> Json:
    if not (kinds := visit.api.kinds()):
        raise Problem(404, "kind_not_found", "No agent is deployed.")
    return redirect(f"/console/overlays/{kinds[0]}")


@route("GET /overlays/*")
def show_overlays(visit: Visit, kind: str) -> Json:
    api = visit.api
    profile, page = api.profile(kind), visit.get(VersionPage, f"/v1/kinds/{kind}/profile/versions", "cursor", limit=20)
    chosen = visit.query.get("version") or next((version.version for version in page.versions), None)
    diff = (
        api.diff_versions(kind, profile.previous if chosen == profile.active else profile.active, chosen)
        if chosen
        else None
    )
    awaiting = [version.awaiting_run_id for version in page.versions if version.awaiting_run_id][:A_PAGE]
    return visit.show(
        "overlays",
        kind=kind,
        kinds=api.kinds(),
        profile=profile,
        page=page,
        diff=diff,
        changes={part: _lines(change) for part, change in diff.changes.items()} if diff else {},
        waiting=[(approval, []) for run_id in awaiting for approval in api.get(run_id).approvals],
        refinements=visit.get(RunPage, "/v1/runs", kind=kind, purpose="refine", limit=10).runs,
    )


def _lines(change: Json) -> list[str]:
    def split(value: object) -> list[str]:
        return (
            []
            if value is None
            else (value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)).splitlines()
        )

    return [*difflib.unified_diff(split(change["from"]), split(change["to"]), lineterm="")][3:]


@route("POST /overlays/*/activate")
def activate(visit: Visit, kind: str) -> Json:
    visit.api.activate(kind, visit.form.get("version", ""), expected_active=visit.form.get("expected"))
    return redirect(f"/console/overlays/{kind}")


@route("POST /overlays/*/rollback")
def roll_back(visit: Visit, kind: str) -> Json:
    visit.api.rollback(kind, expected_moves=visit.number("moves"))
    return redirect(f"/console/overlays/{kind}")
