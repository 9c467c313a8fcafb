"""Route a request to the console, and sign in and out. Importing a module of pages registers them."""

from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from outlast.api.problems import Problem
from outlast.api.resolver import Services, as_problem
from outlast.client.connection import ApiError
from outlast.console import agents, approvals, overlays, runs, spend  # noqa: F401
from outlast.console.request import HOME, ROUTES, SESSION_SECONDS, Request, redirect, route
from outlast.engine.workflow import Json
from outlast.wire import Key


def serve(services: Services, event: Json, context: Any) -> Json:
    request = Request(services, event, context)
    try:
        return _handle(request, event["requestContext"]["http"]["method"], unquote(event["rawPath"]))
    except Exception as error:
        problem = error if isinstance(error, ApiError) else as_problem(error)
        status = problem.status or 400
        advice = " Go back to correct it." if status in (400, 422) else ""
        return request.render("notice", status, title=HTTPStatus(status).phrase, text=problem.detail + advice)


def _handle(request: Request, method: str, path: str) -> Json:
    if method == "POST" and request.event["headers"].get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise Problem(403, "forged_form", "This form was sent from another site.")
    if (method, path) == ("POST", "/console/sign-in"):
        return _sign_in(request)
    request.resume_session()
    if not _authenticate(request):
        status, back = (200, request.url) if method == "GET" else (401, HOME)
        return request.render("sign_in", status, back=back)
    if method == "POST":
        request.check_csrf_token()
    for route_method, pattern, handler in ROUTES:
        if route_method == method and (found := pattern.fullmatch(path)):
            return handler(request, *found.groups())
    raise Problem(404, "not_found", "The console has no such page.")


def _authenticate(request: Request) -> bool:
    try:
        if request.api_key and request.api_key.isascii() and request.api_key.isprintable():
            request.key = request.get(Key, "/v1/keys/self")
    except ApiError as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise
    return request.key is not None


def _sign_in(request: Request) -> Json:
    request.api_key = request.form.get("key", "").strip()
    if not _authenticate(request):
        return request.render("sign_in", 401, back=request.return_url, error="That key is unknown, or was revoked.")
    return redirect(request.return_url, request.session_cookie(SESSION_SECONDS))


@route("POST /sign-out")
def sign_out(request: Request) -> Json:
    return redirect("/console", request.session_cookie(0))


@route("GET (?:/sign-in)?")
def home(request: Request) -> Json:
    return redirect(HOME)
