"""Route a request to the console, and sign in and out. Importing a module of pages registers them."""

from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from outlast.api.problems import Problem
from outlast.api.resolver import Services, as_problem
from outlast.client.connection import ApiError
from outlast.console import agents, approvals, overlays, runs, spend  # noqa: F401
from outlast.console.visit import HOME, ROUTES, SESSION_SECONDS, Visit, redirect, route
from outlast.engine.workflow import Json
from outlast.wire import Key


def serve(services: Services, event: Json, context: Any) -> Json:
    visit = Visit(services, event, context)
    try:
        return _handle(visit, event["requestContext"]["http"]["method"], unquote(event["rawPath"]))
    except Exception as error:
        problem = error if isinstance(error, ApiError) else as_problem(error)
        status = problem.status or 400
        advice = " Go back to correct it." * (status in (400, 422))
        return visit.show("notice", status, title=HTTPStatus(status).phrase, text=problem.detail + advice)


def _handle(visit: Visit, method: str, path: str) -> Json:
    if method == "POST" and visit.event["headers"].get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise Problem(403, "forged_form", "This form was sent from another site.")
    if (method, path) == ("POST", "/console/sign-in"):
        return _sign_in(visit)
    visit.resume_session()
    if not _identify(visit):
        return visit.show("sign_in", *([] if method == "GET" else [401]), back=visit.here if method == "GET" else HOME)
    if method == "POST":
        visit.check_the_form_is_ours()
    for its_method, pattern, handler in ROUTES:
        if its_method == method and (found := pattern.fullmatch(path)):
            return handler(visit, *found.groups())
    raise Problem(404, "not_found", "The console has no such page.")


def _identify(visit: Visit) -> bool:
    try:
        visit.key = (
            visit.get(Key, "/v1/keys/self")
            if visit.secret.isascii() and visit.secret.isprintable() and visit.secret
            else None
        )
    except ApiError as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise
    return visit.key is not None


def _sign_in(visit: Visit) -> Json:
    visit.secret = visit.form.get("key", "").strip()
    if not _identify(visit):
        return visit.show("sign_in", 401, back=visit.back, error="That key is unknown, or was revoked.")
    return redirect(visit.back, visit.session_cookie(SESSION_SECONDS))


@route("POST /sign-out")
def sign_out(visit: Visit) -> Json:
    return redirect("/console", visit.session_cookie(0))


@route("GET (?:/sign-in)?")
def home(visit: Visit) -> Json:
    return redirect(HOME)
