"""The whole API: importing a module of routes registers them."""

from functools import cache

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.models import HTTPBearer

from outlast import wire
from outlast.api import (  # noqa: F401
    agent_routes,
    approval_routes,
    erasure_routes,
    event_routes,
    file_routes,
    job_routes,
    key_routes,
    link_routes,
    memory_routes,
    mesh_routes,
    overlay_routes,
    policy_routes,
    run_routes,
    schedule_routes,
    spend_routes,
    starting,
    tenant_routes,
)
from outlast.api.admission import manifest
from outlast.api.problems import Reply, reply
from outlast.api.resolver import app

__all__ = ["app"]


@app.endpoint("GET /v1/health", "anyone", wire.Health)
def health() -> Reply:
    """200 when the database answers and a manifest is published"""
    manifest()
    return reply(wire.Health())


@app.endpoint("GET /v1/openapi.json", "anyone", None)
def openapi() -> Reply:
    """This document"""
    return Response(200, "application/json", _document())


@cache
def _document() -> str:
    return app.get_openapi_json_schema(title="Outlast", version="1", security_schemes={"key": HTTPBearer()})
