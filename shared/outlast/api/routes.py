"""The whole API: importing a module of routes registers them."""

from functools import cache

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.models import HTTPBearer

from outlast import wire
from outlast.api import (  # noqa: F401
    approval_routes,
    event_routes,
    key_routes,
    link_routes,
    run_routes,
    spend_routes,
    starting,
    store,
    tenant_routes,
)
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request

__all__ = ["app"]


@app.endpoint("GET /v1/health", None, wire.Health)
def health() -> Reply:
    """200 when the database answers and a manifest is published"""
    if store.read_manifest(request.engine.database) is None:
        raise Problem(503, "not_deployed", "No manifest has been published yet.")
    return reply(wire.Health())


@app.endpoint("GET /v1/openapi.json", None, None)
def openapi() -> Reply:
    """This document"""
    return Response(200, "application/json", _document())


@cache
def _document() -> str:
    return app.get_openapi_json_schema(title="Outlast", version="1", security_schemes={"key": HTTPBearer()})
