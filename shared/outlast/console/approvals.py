"""The approvals inbox."""

from collections.abc import Sequence

from outlast.api.bodies import parse_json
from outlast.api.link_routes import MESSAGES_BEFORE
from outlast.client.connection import run_path
from outlast.console.visit import Visit, redirect, route
from outlast.engine.workflow import Json
from outlast.wire import Approval, ApprovalPage, MessagePage

A_PAGE = 10


def with_what_came_before(
    visit: Visit, approvals: Sequence[Approval], but: str = ""
) -> list[tuple[Approval, list[Json]]]:
    """`but` is a run whose conversation the page already shows."""
    return [
        (
            each,
            []
            if each.run_id == but
            else visit.get(MessagePage, run_path(each.run_id) + "/messages", last=MESSAGES_BEFORE).messages,
        )
        for each in approvals[:A_PAGE]
    ]


@route("GET /approvals")
def inbox(visit: Visit) -> Json:
    page = visit.get(ApprovalPage, "/v1/approvals", "tenant", "cursor", limit=A_PAGE)
    return visit.show(
        "approvals", waiting=with_what_came_before(visit, page.approvals), cursor=page.next_cursor, poll=10
    )


@route("POST /runs/*/signals/*")
def decide(visit: Visit, run_id: str, signal: str) -> Json:
    body: Json = {name: value for name, value in visit.form.items() if name != "csrf"}
    if "arguments" in body:
        body["arguments"] = parse_json(body["arguments"].encode())
    visit.api._signal(run_id, signal, body)
    return redirect(visit.back)
