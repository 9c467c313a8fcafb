"""Follow a run: its events and its live text, as JSON or as server-sent events, in replies that end."""

import hmac
from datetime import timedelta
from typing import Annotated

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.params import Header, Query

from outlast import wire
from outlast.api import views
from outlast.api.paging import MAX_WAIT_SECONDS, Position, Wait, fitting, poll
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine import history, previews, runs
from outlast.engine.change import NoSuchRun
from outlast.engine.rows import Run
from outlast.loop.state import LOOP

ITEMS_PER_PAGE = 200
LINK_LIFE = timedelta(hours=1)
_CURSOR = r"^[0-9]{1,9}(\.[0-9]{1,9}){3}$"  # the last event, then the last preview's place
LastEventId = Annotated[str | None, Header(alias="Last-Event-ID", pattern=_CURSOR)]
Cursor = Annotated[str | None, Query(pattern=_CURSOR, description="An item's. Live text is then included.")]


@app.endpoint("GET /v1/runs/<run_id>/events", "reader", wire.EventPage)
def list_events(
    run_id: str, after: Position = 0, cursor: Cursor = None, wait: Wait = 0, last_event_id: LastEventId = None
) -> Reply:
    """Read a run's events, waiting for one if there is none yet"""
    request.any_run(run_id)
    if "text/event-stream" in request.event.headers.get("accept", ""):
        return _as_stream(run_id, last_event_id or cursor or f"{after}.0.0.0", wait)
    # Whoever follows live text is also the one to act when the run is suspended.
    page = poll(
        lambda: _page(run_id, cursor or f"{after}.0.0.0", live=cursor is not None),
        lambda page: bool(page.events) or page.status not in (("running",) if cursor else ("running", "suspended")),
        wait,
    )
    return reply(page)


@app.endpoint("POST /v1/runs/<run_id>/links", "reader", wire.EventsLink, status=201)
def make_events_link(run_id: str) -> Reply:
    """Make a link to a run's events for a browser's EventSource, which cannot send a key"""
    expires = (request.engine.now() + LINK_LIFE).replace(microsecond=0)
    href = f"/v1/links/{run_id}?token={_token(request.run(run_id), int(expires.timestamp()))}"
    return reply(wire.EventsLink(href=href, expires_at=expires), 201)


@app.endpoint("GET /v1/links/<run_id>", "anyone", None)
def stream_by_link(
    run_id: str,
    token: Annotated[str, Query()] = "",
    after: Position = 0,
    wait: Wait = 0,
    last_event_id: LastEventId = None,
) -> Reply:
    """A run's events and live text, as server-sent events"""
    run, expires = runs.find(request.engine, run_id), token.partition(".")[0]
    well_formed = token.isascii() and expires.isdigit() and len(expires) < 12
    if not (run and well_formed and hmac.compare_digest(token, _token(run, int(expires)))):
        raise Problem(403, "invalid_link", "This link is not valid: its token does not belong to this run.")
    if int(expires) <= request.engine.now().timestamp():
        raise Problem(410, "link_expired", "This link has expired.")
    stream = _as_stream(run_id, last_event_id or f"{after}.0.0.0", wait)
    stream.headers["Access-Control-Allow-Origin"] = "*"  # the token is all that lets anyone in
    return stream


def _token(run: Run, expires: int) -> str:
    return f"{expires}.{request.engine.codec.digest(f'events {run.id} {expires}').hex()}"


def _as_stream(run_id: str, cursor: str, wait: float) -> Reply:
    """API Gateway passes on a reply only when it is whole, so each ends and EventSource asks for the next."""
    page = poll(
        lambda: _page(run_id, cursor, live=True),
        lambda page: bool(page.events) or page.status not in ("running", "suspended"),
        wait or MAX_WAIT_SECONDS,
    )
    if not page.events and page.status not in ("running", "suspended"):
        return Response(204, body="")  # which tells EventSource to stop
    items = "".join(f"id: {item.cursor}\ndata: {item.model_dump_json()}\n\n" for item in page.events)
    return Response(200, "text/event-stream", f"retry: 50\n\n{items}", {"Cache-Control": "no-store"})


def _page(run_id: str, cursor: str, *, live: bool) -> wire.EventPage:
    engine = request.engine
    after, since, attempt, number = map(int, cursor.split("."))
    run = runs.find(engine, run_id)
    if run is None:
        raise NoSuchRun(run_id)
    after = after if run.workflow == LOOP else max(after, history.first_sequence(engine, run_id) - 1)
    through = min(run.sequence, after + ITEMS_PER_PAGE)
    stored = history.read(engine, run_id, after, through) if through > after else []
    place, is_operator = f"{since}.{attempt}.{number}", hasattr(request, "key") and request.key.role == "operator"
    items = [views.event(engine, run, e, f"{e.sequence}.{place}", for_an_operator=is_operator) for e in stored]
    if live and through == run.sequence and not run.ended_at:
        for preview in previews.read(engine, run_id, (since, attempt, number), through, ITEMS_PER_PAGE):
            place = ".".join(map(str, (through, *preview.place)))
            items.append(
                wire.Event(
                    run_id=run.id,
                    thread_id=run.thread_id,
                    sequence=through,
                    at=preview.at,
                    cursor=place,
                    **preview.value,
                )
            )
    return wire.EventPage.model_validate({"events": fitting(items), "status": views.as_it_stands(engine, run).status})
