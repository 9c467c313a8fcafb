"""Start, find and cancel runs."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pydantic_core import to_json

from outlast.engine import previews
from outlast.engine.change import LockedChange, NoSuchRun
from outlast.engine.core import Engine
from outlast.engine.database import Row, Session
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run
from outlast.engine.sql import SQL
from outlast.engine.workflow import FORMAT_VERSION, Json
from outlast.logs import log_error

MAX_POSTED, MAX_POSTED_BYTES = 1000, 8 * 1024 * 1024  # of one type, to one run


class TooManyPosted(Exception):
    pass


class ThreadMovedOn(Exception):
    """Another run has this position on the thread."""


@dataclass
class NewRun:
    workflow: str
    kind: str
    tenant: str | None
    data: Json = field(default_factory=dict)
    payload: Json = field(default_factory=dict)
    thread_id: str | None = None
    thread_position: int = 0
    purpose: str = "agent"
    source: str | None = None  # the run that its payload was copied from
    evidence: Sequence[str] = ()  # the runs that it is erased with
    places: int = 1  # the runs that it will have open at once
    starts: int = 1  # and in all
    traceparent: str | None = None


def new_id(prefix: str) -> str:
    """Unique, and in order of creation."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{secrets.token_hex(8)}"


def start(
    engine: Engine,
    new: NewRun,
    request_key: bytes | None = None,
    request_digest: bytes | None = None,
    admit: Callable[[Session], None] = lambda session: None,
) -> Run:
    """Starts with the same `request_key` give the same run. `admit` sees a new run inserted, and may raise."""
    run_id = new_id("run")
    key = engine.codec.keyring.create(run_id)
    payload, keep = engine.offer(run_id, new.payload)

    def insert_and_admit(session: Session) -> None:
        if insert(session, run_id, new, key, request_key, request_digest):
            admit(session)

    def begin(locked: LockedChange) -> Run:
        if locked.run.sequence == 0:
            locked.append("run_started", new.data, payload)
            locked.call(keep)
            if "retry_after" in new.data:  # it waits to begin, which counts from now
                locked.decide()
        return locked.run

    try:
        return engine.change(run_id, begin, before=insert_and_admit)
    except NoSuchRun:  # another start got in first
        if first := request_key and find_by_request(engine, request_key):
            return first
        raise ThreadMovedOn from None


def insert(
    session: Session,
    run_id: str,
    new: NewRun,
    key: Row | None,
    request_key: bytes | None = None,
    request_digest: bytes | None = None,
) -> bool:
    """The row alone, with no event yet. False if another run has its request key or its place on the thread."""
    for source in filter(None, (new.source, *new.evidence)):
        if not session.one(SQL["keep_run"], run_id=source):
            raise Erased(source)
    row = vars(new) | {"run_id": run_id, "thread_id": new.thread_id or new_id("thread"), "version": FORMAT_VERSION}
    inserted = session.one(SQL["insert_run"], **row, request_key=request_key, request_digest=request_digest)
    if inserted and key:
        session.all(SQL["insert_key"], **key)
    if inserted and new.evidence:
        session.all(SQL["insert_evidence"], run_id=run_id, evidence=[*new.evidence])
    return bool(inserted)


def find(engine: Engine, run_id: str) -> Run | None:
    row = engine.database.one(SQL["find_run"], run_id=run_id)
    return Run.of(row) if row else None


def find_by_request(engine: Engine, request_key: bytes) -> Run | None:
    row = engine.database.one(SQL["find_run_by_request"], request_key=request_key)
    return Run.of(row) if row else None


def last_of_thread(engine: Engine, tenant: str | None, thread_id: str) -> Run | None:
    row = engine.database.one(SQL["last_of_thread"], tenant=tenant, thread_id=thread_id)
    return Run.of(row) if row else None


@dataclass(frozen=True, kw_only=True)
class Filters:
    tenant: str | None = None
    kind: str | None = None
    purpose: str | None = None
    status: str | None = None
    stop: str | None = None
    failure: str | None = None
    thread_id: str | None = None
    tags: list[str] | None = None
    since: datetime | None = None
    until: datetime | None = None
    before: int | None = None  # a run's number


def newest(engine: Engine, workflow: str, limit: int, filters: Filters) -> list[Run]:
    def number_at(time: datetime, margin: int) -> int:
        """Runs are numbered within moments of their `created_at`, so a minute's margin misses none."""
        return int(engine.database.all(SQL["run_number_at"], workflow=workflow, now=time, margin=margin)[0]["number"])

    # They are asked for apart, so that the planner knows how wide the span is.
    low = number_at(filters.since, -1) if filters.since else 0
    high = min(filters.before or 2**62, number_at(filters.until, 1) if filters.until else 2**62)
    rows = engine.database.all(SQL["newest_runs"], workflow=workflow, limit=limit, low=low, high=high, **vars(filters))
    return [Run.of(row) for row in rows]


def post(engine: Engine, run_id: str, type: str, id: str, data: Json, payload: Json) -> bool:
    """Give the run an event, once for each id. False if the run would end before deciding on it."""
    (encoded, keep), size = engine.offer(run_id, payload), len(to_json(payload))

    def append(locked: LockedChange) -> bool:
        [posted] = locked.session.all(SQL["find_posted"], run_id=run_id, type=type, id=id)
        if posted["is_known"]:
            return True
        if locked.is_ending():
            return False
        if posted["count"] >= MAX_POSTED or posted["bytes"] + size > MAX_POSTED_BYTES:
            raise TooManyPosted
        locked.append(type, {"id": id, "bytes": size, **data}, encoded)
        locked.call(keep)
        return True

    return engine.change(run_id, append)


def cancel(engine: Engine, run: Run, by: str) -> Run:
    """End the run unless it has ended. It needs no workflow and no key, so it works on a stalled run too."""
    try:
        shown = [preview.value for preview in previews.read(engine, run.id, previews.START, run.sequence)]
        payload = engine.codec.encode(run.id, {"previews": shown}) if shown else None
    except Exception as error:
        log_error("could not keep the previews", error, run_id=run.id)
        payload = None

    def end(locked: LockedChange) -> Run:
        # Their task may have been recorded meanwhile.
        first = {"after": [0], "through": run.sequence, "limit": 1, "is_detail": False}
        current = locked.session.one(SQL["read_previews"], run_id=run.id, **first)
        locked.cancel(by, payload if current else None)
        return locked.run

    return engine.change(run.id, end)
