"""The link in a webhook: whoever has it may see and decide that one call, with no key."""

import hmac
from typing import Annotated
from urllib.parse import parse_qsl

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.params import Query
from pydantic import ValidationError

from outlast import pages, wire
from outlast.api.bodies import MAX_SIGNAL_BYTES, Signal, parse_json
from outlast.api.decisions import decide, why_closed
from outlast.api.problems import Problem, Reply, invalid, reply
from outlast.api.resolver import app, request
from outlast.engine import waits
from outlast.engine.workflow import Json
from outlast.loop.approvals import as_approval
from outlast.loop.policy import unmet

MESSAGES_BEFORE = 8  # that an approver is shown

Token = Annotated[str, Query()]


@app.endpoint("GET /v1/links/<run_id>/<signal>", "anyone", None)
def show_link(run_id: str, signal: str, token: Token = "") -> Reply:
    """Show a call and the three choices; it never decides"""
    try:
        wait, question = open_link(run_id, signal, token)
    except Problem as problem:
        if not _from_browser():
            raise
        return _notice(problem.detail, problem.status)
    if wait.closed_as:
        return _notice(f"Nothing is left to do: {why_closed(request.engine, wait)}.")
    messages = request.services.transcripts.get(run_id)[1].so_far[-MESSAGES_BEFORE:]
    action = None if unmet(question, {}) else f"./{signal}/form?token={token}"
    return _page(
        "link", 200, call=as_approval(wait, question), messages=messages, action=action, now=request.engine.now()
    )


@app.endpoint("POST /v1/links/<run_id>/<signal>", "anyone", wire.Decided, max_body=MAX_SIGNAL_BYTES)
def decide_by_link(run_id: str, signal: str, decision: Signal, token: Token = "") -> Reply:
    """Approve, edit or reject a call"""
    wait, _ = open_link(run_id, signal, token)
    return reply(decide(wait, decision, key=None))


@app.endpoint("POST /v1/links/<run_id>/<signal>/form", "anyone", None, max_body=MAX_SIGNAL_BYTES)
def decide_by_form(run_id: str, signal: str, token: Token = "") -> Reply:
    """Take the form on a link's page"""
    form = dict(parse_qsl(request.body.decode(errors="replace")))
    try:
        wait, _ = open_link(run_id, signal, token)
        decided = decide(wait, _decision(form), key=None)
    except Problem as problem:
        advice = " Go back to correct it." if problem.status in (400, 422) else ""
        return _notice(problem.detail + advice, problem.status)
    return _notice(f"Your decision is recorded: {decided.decision}.")


def _decision(form: dict[str, str]) -> Signal:
    fields: Json = {**form}
    if "arguments" in form:
        fields["arguments"] = parse_json(form["arguments"].encode())
    try:
        return Signal.model_validate(fields)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def open_link(run_id: str, signal: str, token: str, kept_as: str = "token") -> tuple[waits.Wait, Json]:
    wait = waits.find(request.engine, run_id, signal)
    question = request.engine.codec.decode(wait.run_id, wait.question) if wait else None
    secret = question and question.get(kept_as)
    if not (wait and question and secret and hmac.compare_digest(token.encode(errors="replace"), secret.encode())):
        raise Problem(403, "invalid_link", "This link is not valid: its token does not belong to this approval.")
    if wait.overdue:
        raise Problem(410, "link_expired", f"This link expired at {wait.deadline.isoformat(timespec='seconds')}.")
    return wait, question


def _from_browser() -> bool:
    return "text/html" in request.event.headers.get("accept", "")


def _notice(text: str, status: int = 200) -> Reply:
    return _page("notice", status, title="Approval", text=text)


def _page(template: str, status: int, **values: object) -> Reply:
    html, headers = pages.render(template, **values)
    return Response(status, body=html, headers=headers)
