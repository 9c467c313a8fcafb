"""Erase runs, agents and tenants."""

from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Query

from outlast import wire
from outlast.api.paging import Name
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.codec import owner_of
from outlast.engine.database import Row
from outlast.features.agents import directory
from outlast.features.agents.directory import Address
from outlast.features.agents.views import no_agent
from outlast.features.memory import scope_of_agent
from outlast.features.tenants import erasure

Copies = Annotated[
    bool, Query(description="Also its forks, the later runs of its thread, and those that its cache entries answered.")
]


@app.endpoint("DELETE /v1/runs/<run_id>", "operator", wire.Erasure, status=202)
def erase_run(run_id: str, copies: Copies = False) -> Reply:
    """Erase a run, whether or not it has ended"""
    database = request.engine.database
    if not _is_ours(erasure.find(database, run_id=run_id)):
        run = request.run(run_id)
        if (owner := owner_of(run_id)) != run_id:
            raise Problem(409, "child_run", f"This run shares its key and its text with {owner}. Erase that.")
        erasure.erase_run(database, run, request.key.id, with_copies=copies)
    if copies and (found := erasure.find(database, run_id=run_id)):  # an earlier request may have left them
        erasure.erase_copies(database, found["id"], request.key.id)
    return _report(erasure.find(database, run_id=run_id), 202)


@app.endpoint("DELETE /v1/agents/<kind>/<name>", "operator", wire.Erasure, status=202)
def erase_agent(kind: str, name: str, tenant: Name = None, copies: Copies = False) -> Reply:
    """Halt an agent, and erase it with its ops, memory, episodes and workspace"""
    engine, address = request.engine, Address(request.tenant(tenant), kind, name)
    digest = engine.codec.digest(address.key.hex())
    if agent := directory.find(engine, address):
        scope = scope_of_agent(agent.address)
        erasure.erase_run(engine.database, agent.run, request.key.id, with_copies=copies, agent=digest, scope=scope)
    if not (found := erasure.find(engine.database, agent=digest)):
        raise no_agent(address)
    for each in engine.database.all(erasure.SQL["erasures_that_left_copies"], agent=digest) if copies else ():
        erasure.erase_copies(engine.database, each["id"], request.key.id)  # of its earlier incarnations too
    return _report(erasure.find(engine.database, id=found["id"]), 202)


@app.endpoint("DELETE /v1/tenants/<tenant>", "operator", wire.Erasure, status=202, all_tenants=True)
def erase_tenant(tenant: str) -> Reply:
    """Erase a tenant's runs, agents, memory, keys, budgets and limits"""
    database = request.engine.database
    return _report(erasure.find(database, id=erasure.erase_tenant(database, tenant, request.key.id)), 202)


@app.endpoint("GET /v1/erasures/<erasure_id>", "operator", wire.Erasure)
def get_erasure(erasure_id: str) -> Reply:
    """Read an erasure's report"""
    return _report(erasure.find(request.engine.database, id=erasure_id), 200)


def _is_ours(found: Row | None) -> bool:
    return found is not None and request.key.tenant in (None, found["tenant"])


def _report(found: Row | None, status: int) -> Reply:
    if not (found and _is_ours(found)):
        raise Problem(404, "erasure_not_found", "There is no such erasure.")
    stage = "swept" if found["swept"] else "erased" if found["erased_at"] else "erasing"
    report = wire.Erasure.model_validate(found | {"status": stage, "href": f"/v1/erasures/{found['id']}"})
    answer = reply(report, status)
    answer.headers["Location"] = report.href
    return answer
