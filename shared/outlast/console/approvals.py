"""The approvals inbox."""

from collections.abc import Sequence

from outlast.api.bodies import parse_json
from outlast.api.link_routes import MESSAGES_BEFORE
from outlast.client.connection import run_path
from outlast.console.request import Request, redirect, route
from outlast.engine.workflow import Json
from outlast.wire import Approval, ApprovalPage, MessagePage

APPROVALS_PER_PAGE = 10


def with_recent_messages(
    request: Request, approvals: Sequence[Approval], shown_run: str = ""
) -> list[tuple[Approval, list[Json]]]:
    """The page already shows the conversation of `shown_run`."""

    def recent(run_id: str) -> list[Json]:
        return request.get(MessagePage, run_path(run_id) + "/messages", last=MESSAGES_BEFORE).messages

    return [(each, [] if each.run_id == shown_run else recent(each.run_id)) for each in approvals[:APPROVALS_PER_PAGE]]


@route("GET /approvals")
def inbox(request: Request) -> Json:
    page = request.get(ApprovalPage, "/v1/approvals", "tenant", "cursor", limit=APPROVALS_PER_PAGE)
    waiting = with_recent_messages(request, page.approvals)
    return request.render("approvals", waiting=waiting, cursor=page.next_cursor, poll=10)


@route("POST /runs/*/signals/*")
def decide(request: Request, run_id: str, signal: str) -> Json:
    body: Json = {name: value for name, value in request.form.items() if name != "csrf"}
    if "arguments" in body:
        body["arguments"] = parse_json(body["arguments"].encode())
    request.api._signal(run_id, signal, body)
    return redirect(request.return_url)
