"""Read and forget a scope's entries and episodes."""

from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Query
from pydantic import BaseModel, Field

from outlast.api.hooks import ApiHooks
from outlast.api.paging import Limit, Name, Position, fitting
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine import audit
from outlast.engine.database import Session
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.memory import MemoryOptions, MemoryTask, entries, is_stored, store
from outlast.loop.hooks import Prepared
from outlast.loop.manifest import Kind
from outlast.wire import agents as wire

SCOPE = r"^[A-Za-z0-9._:/@+-]{1,300}$"
ScopeName = Annotated[str, Query(pattern=SCOPE, description="A named agent's is `agent:<kind>/<name>`.")]


@app.endpoint("GET /v1/memory", "reader", wire.Memory)
def get_memory(scope: ScopeName, tenant: Name = None) -> Reply:
    """Read a scope's entries"""
    stored = store.find(request.engine, wanted := store.Scope(request.tenant(tenant), scope))
    return reply(wire.Memory(**vars(wanted), blocks=entries.texts(stored.blocks) if stored else {}))


@app.endpoint("DELETE /v1/memory", "caller", wire.Memory)
def forget_memory(scope: ScopeName, tenant: Name = None) -> Reply:
    """Delete a scope's entries and episodes"""
    owner, by = request.tenant(tenant), request.key.id

    def forget(session: Session) -> None:
        store.forget(session, store.Scope(owner, scope), None)
        audit.record(session, by, "memory_forgotten", owner)

    request.engine.database.transaction(forget)
    return reply(wire.Memory(scope=scope, tenant=owner, blocks={}))


@app.endpoint("GET /v1/episodes", "reader", wire.EpisodePage)
def list_episodes(scope: ScopeName, tenant: Name = None, cursor: Position = 0, limit: Limit = 200) -> Reply:
    """List a scope's episodes, oldest first"""
    stored = store.find(request.engine, store.Scope(request.tenant(tenant), scope))
    rows = store.episodes(request.engine, stored, limit + 1, after=cursor) if stored else []
    page = fitting(wire.Episode.model_validate(row) for row in rows[:limit])
    return reply(wire.EpisodePage(episodes=page, next_cursor=str(cursor + len(page)) if rows[len(page) :] else None))


class _Start(BaseModel):
    memory_scope: str | None = Field(
        None, pattern=SCOPE, description="Turns memory on. Any of the tenant's runs may name it."
    )


class MemoryApi(ApiHooks):
    fields = _Start

    def fork(self, source: Run, kind: Kind) -> Prepared | None:
        return None if is_stored(kind.options(MemoryOptions)) else Prepared(task=MemoryTask(memory_scope=None))

    def check(self, kind: Kind, task: Json) -> None:
        if MemoryTask.of(task).memory_scope and not is_stored(kind.options(MemoryOptions)):
            raise Problem(
                422, "no_memory_store", "`memory_scope` needs `harness.add(..., memory=True)` for this agent."
            )
