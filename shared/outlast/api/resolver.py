"""Powertools' resolver, with keys, roles and body limits checked before anything is validated."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_args
from urllib.parse import unquote

import psycopg
from aws_lambda_powertools.event_handler import APIGatewayHttpResolver, Response
from aws_lambda_powertools.event_handler.api_gateway import ResponseBuilder, Route
from aws_lambda_powertools.event_handler.exceptions import NotFoundError
from aws_lambda_powertools.event_handler.openapi.exceptions import RequestValidationError
from aws_lambda_powertools.utilities.data_classes import APIGatewayProxyEventV2
from pydantic import BaseModel

from outlast.api import store
from outlast.api.bodies import MAX_BODY_BYTES, parse_json, read_body
from outlast.api.problems import Problem, invalid
from outlast.engine import runs
from outlast.engine.change import NoSuchRun
from outlast.engine.codec import owner_of
from outlast.engine.core import Engine
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run
from outlast.engine.workflow import Json, NewerFormat
from outlast.kinds.overlay import Refused
from outlast.kinds.policies import Unreadable
from outlast.logs import log_error
from outlast.loop.state import LOOP, OF_AN_AGENT
from outlast.loop.transcript import Transcripts
from outlast.wire import Key, ProblemDetails, Role

Handler = TypeVar("Handler", bound=Callable[..., Any])

ID_IN_A_PATH = r"[A-Za-z0-9._:@+-]{1,200}"
ROLES: tuple[Role, ...] = get_args(Role)  # each may do all that those before it may


class Services:
    """What one sandbox keeps between requests."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.transcripts = Transcripts(engine)


class _Request(threading.local):
    """The request being served. `outlast dev` serves several at once, each on its own thread."""

    services: Services
    event: APIGatewayProxyEventV2
    key: Key

    def __init__(self) -> None:
        self.context: Json = {}

    @property
    def engine(self) -> Engine:
        return self.services.engine

    def tenant(self, named: str | None) -> str | None:
        return self.key.tenant or named

    def run(self, run_id: str) -> Run:
        return self.any_run(run_id, LOOP)

    def conversation(self, run_id: str) -> Run:
        if (run := self.run(run_id)).purpose not in OF_AN_AGENT:
            raise Problem(
                409, "not_an_agent_run", f"This run's purpose is `{run.purpose}`, so it has no conversation to go on."
            )
        return run

    def any_run(self, run_id: str, workflow: str | None = None) -> Run:
        """Another tenant's run looks exactly like one that does not exist."""
        run = runs.find(self.engine, run_id)
        if ":" in run_id and not runs.find(self.engine, owner_of(run_id)):  # its erasure has not yet reached it
            run = None
        if run is None or self.key.tenant not in (None, run.tenant) or workflow not in (None, run.workflow):
            raise Problem(404, "run_not_found", f"There is no run {run_id}.")
        return run


request = _Request()


@dataclass(frozen=True)
class Guard:
    role: Role | None
    max_body: int
    all_tenants: bool


class Resolver(APIGatewayHttpResolver):
    # Powertools keeps these two on the class and the instance, where threads would share them.
    current_event = property(lambda _: request.event)
    context = property(lambda _: request.context, lambda _, value: None)

    def __init__(self) -> None:
        super().__init__(enable_validation=True)
        self.guards: dict[Callable[..., Any], Guard] = {}
        self.exception_handler(Exception)(_as_problem)
        self.not_found(_as_problem)

    def endpoint(
        self,
        route: str,
        role: Role | None,
        replies: type[BaseModel] | None,
        *,
        status: int = 200,
        max_body: int = MAX_BODY_BYTES,
        all_tenants: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Register `METHOD /path` for keys of at least `role`, or for anyone. `all_tenants` bars a tenant's keys."""
        method, path = route.split()
        success: Any = {"application/json": {"model": replies}} if replies else {"*/*": {"schema": {}}}
        problem: Any = {"description": "A problem", "content": {"application/problem+json": {"model": ProblemDetails}}}
        responses = dict.fromkeys((400, 401, 403, 404, 409, 410, 413, 422, 429, 503), problem)
        responses[status] = {"description": "Success", "content": success}

        needs = f"Needs the role `{role}` or a higher one." if role else "Needs no key."

        def register(handler: Handler) -> Handler:
            self.guards[handler] = Guard(role, max_body, all_tenants)
            self.route(
                path,
                method,
                summary=handler.__doc__,
                description=needs + " The key must have no tenant." * all_tenants,
                operation_id=handler.__name__,
                status_code=status,
                responses=responses,
                security=[{"key": []}] if role else [],
            )(handler)
            return handler

        return register

    def serve(self, services: Services, event: Json, context: Any) -> Json:
        request.services = services
        request.event = APIGatewayProxyEventV2(event | {"headers": dict(event.get("headers") or {})})
        return self.resolve(event, context)

    def _call_route(self, route: Route, route_arguments: dict[str, str]) -> ResponseBuilder[Any]:
        ids = {name: unquote(value) for name, value in route_arguments.items()}
        try:
            if guard := self.guards.get(route.func):
                self._admit(guard, route, ids)
        except Exception as error:
            return ResponseBuilder(_as_problem(error), route=route)
        return super()._call_route(route, ids)

    def _admit(self, guard: Guard, route: Route, ids: dict[str, str]) -> None:
        if guard.role:
            request.key = _authenticate(guard.role)
        if guard.all_tenants and request.key.tenant:
            raise Problem(403, "tenant_key", "This needs a key that belongs to no tenant.")
        if not all(re.fullmatch(ID_IN_A_PATH, id) for id in ids.values()):
            raise Problem(404, "not_found", "The path holds something that is not an id.")
        event = request.event.raw_event
        body = read_body(event, guard.max_body)
        if route.dependant.body_params:  # it is JSON, whatever `curl -d` calls it
            event["headers"] = {k: v for k, v in event["headers"].items() if k.lower() != "content-type"}
            vars(request.event)["json_body"] = parse_json(body)


def _authenticate(needed: Role) -> Key:
    headers = request.event.headers
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    # Behind a JWT or IAM authorizer, `Authorization` is the gateway's.
    secret = (headers.get("x-api-key") or (bearer if scheme.lower() == "bearer" else "")).strip()
    if not secret:
        raise Problem(401, "missing_key", "Send an API key as `Authorization: Bearer <key>`, or as `X-Api-Key`.")
    key = store.find_key(request.engine.database, secret)
    if key is None:
        raise Problem(401, "unknown_key", "This API key is unknown or was revoked.")
    require_role(key, needed)
    return key


def require_role(key: Key, needed: Role) -> None:
    if ROLES.index(key.role) < ROLES.index(needed):
        raise Problem(403, "role_too_low", f"This needs the role `{needed}`; the key has `{key.role}`.")


def as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, RequestValidationError):
        return invalid(error.errors())
    if isinstance(error, NoSuchRun | Erased):
        return Problem(404, "run_not_found", f"The run {error} has just been erased.")
    if isinstance(error, Refused):
        return Problem(422, "invalid_overlay", f"The overlay is refused: {error}.")
    if isinstance(error, Unreadable):
        return Problem(409, "policy_unreadable", str(error))
    if isinstance(error, NewerFormat):
        return Problem(503, "newer_format", "A later release has changed this run. Try again after its deploy.")
    if isinstance(error, NotFoundError):
        return Problem(404, "no_such_route", "No route has this method and path. See /v1/openapi.json.")
    log_error("a request failed", error)
    if isinstance(error, psycopg.OperationalError):
        return Problem(503, "database_unavailable", "The database cannot be reached. Try again.")
    return Problem(500, "internal_error", f"{type(error).__name__}. The api function's log says where.")


def _as_problem(error: Exception) -> Response[str]:
    return as_problem(error).response()


app = Resolver()
