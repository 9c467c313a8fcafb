"""Start, find and cancel runs."""

import secrets
import time
from dataclasses import dataclass

from outlast.engine.change import LockedChange, NoSuchRun
from outlast.engine.core import Engine
from outlast.engine.rows import Run
from outlast.engine.sql import SQL
from outlast.engine.workflow import FORMAT_VERSION, End, Json


@dataclass(frozen=True)
class NewRun:
    workflow: str
    kind: str
    tenant: str | None
    data: Json
    payload: Json
    request_key: bytes | None = None  # starts with the same key give the same run
    request_digest: bytes | None = None


def new_id(prefix: str) -> str:
    """Unique, and in order of creation."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{secrets.token_hex(8)}"


def start(engine: Engine, new: NewRun) -> Run:
    run_id, thread_id = new_id("run"), new_id("thread")
    payload = engine.codec.encode(run_id, new.payload)
    row = {**vars(new), "run_id": run_id, "thread_id": thread_id, "version": FORMAT_VERSION}

    def begin(locked: LockedChange) -> Run:
        if locked.run.sequence == 0:
            locked.append("run_started", new.data, payload)
        return locked.run

    try:
        return engine.change(run_id, begin, before=lambda session: session.all(SQL["insert_run"], **row))
    except NoSuchRun:  # another start with this request key got in first
        if first := new.request_key and find_by_request(engine, new.request_key):
            return first
        raise


def find(engine: Engine, run_id: str) -> Run | None:
    row = engine.database.one(SQL["find_run"], run_id=run_id)
    return Run.of(row) if row else None


def find_by_request(engine: Engine, request_key: bytes) -> Run | None:
    row = engine.database.one(SQL["find_run_by_request"], request_key=request_key)
    return Run.of(row) if row else None


def newest(
    engine: Engine, *, tenant: str | None, kind: str | None, status: str | None, before: str | None, limit: int
) -> list[Run]:
    rows = engine.database.all(SQL["newest_runs"], tenant=tenant, kind=kind, status=status, before=before, limit=limit)
    return [Run.of(row) for row in rows]


def cancel(engine: Engine, run_id: str, by: str) -> Run:
    """End the run unless it has ended. It needs no workflow, so it works on a stalled run too."""

    def end(locked: LockedChange) -> Run:
        if not locked.run.ended_at:
            locked.append("cancel_requested", {"by": by})
            locked.end(End("cancelled"))
        return locked.run

    return engine.change(run_id, end)
