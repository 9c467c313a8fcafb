"""Memory and episodes in Postgres."""

from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from outlast.engine.core import Engine
from outlast.engine.database import Row, Session, load_queries
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run
from outlast.engine.runs import new_id
from outlast.engine.sql import SQL as ENGINE_SQL
from outlast.engine.sql import to_json
from outlast.engine.workflow import Hook, Json
from outlast.features.memory import Blocks
from outlast.loop.state import labels_in

SQL = load_queries("outlast.features.memory")


@dataclass(frozen=True)
class Scope:
    tenant: str | None
    scope: str


@dataclass(frozen=True)
class Stored:
    id: str
    blocks: Blocks


@dataclass
class Edit:
    """A memory under its lock."""

    session: Session
    id: str
    blocks: Blocks

    def mark_consolidated(self, episodes: list[str]) -> int:
        """Returns how many were evicted before any pass had read them."""
        lost: int = self.session.all(SQL["mark_consolidated"], id=self.id, run_ids=episodes)[0]["episodes_lost"]
        return lost


def find(engine: Engine, scope: Scope) -> Stored | None:
    row = engine.database.one(SQL["find_memory"], **vars(scope))
    try:
        return Stored(row["id"], _blocks(engine, row)) if row else None
    except Erased:  # by a reset, just now
        return None


def open_for(engine: Engine, run_id: str, scope: Scope) -> str:
    """The memory's id. It is made if need be, unless the run that wants it has been erased."""
    if row := engine.database.one(SQL["find_memory"], **vars(scope)):
        return str(row["id"])
    key = engine.codec.keyring.create(new_id("memory"))

    def insert(session: Session) -> None:
        _keep_run(session, run_id)
        if session.one(SQL["insert_memory"], id=key["owner"], **vars(scope)):
            session.all(ENGINE_SQL["insert_key"], **key)

    engine.database.transaction(insert)
    return open_for(engine, run_id, scope)


def edit(engine: Engine, id: str, run_id: str, key: str, change: Callable[[Edit], Json]) -> Json | None:
    """Once for each run and key: a repeat gives the first outcome. None if the memory has been reset."""

    def once(session: Session) -> Json | None:
        _keep_run(session, run_id)
        row = session.one(SQL["lock_memory"], id=id)
        if earlier := session.one(SQL["find_edit"], run_id=run_id, key=key):
            return dict(earlier["outcome"])
        if not row:
            return None
        outcome = change(locked := Edit(session, id, _blocks(engine, row)))
        payload, entries = engine.codec.encode(id, locked.blocks, inline=True), sum(map(len, locked.blocks.values()))
        session.all(
            SQL["save_edit"], id=id, payload=payload, entries=entries, run_id=run_id, key=key, outcome=to_json(outcome)
        )
        return outcome

    with suppress(Erased):
        engine.codec.keyring.of(id)  # so that KMS is not called under the lock
    return engine.database.transaction(once)


def appending_episode(engine: Engine, run_id: str, scope: Scope, op: Run, text: str, most: int) -> Hook:
    id = open_for(engine, run_id, scope)
    payload = b64encode(engine.codec.encode(id, {"text": text, "labels": labels_in(op.state)}, inline=True)).decode()
    episode = {"memory_id": id, "number": op.number, "op": op.id, "stop": op.stop, "payload": payload}
    return Hook("append_episode", episode | {"most": most})


def episodes(engine: Engine, memory: Stored, limit: int, *, pending: bool = False, after: int = 0) -> list[Row]:
    """Oldest first."""
    rows = engine.database.all(SQL["episodes"], id=memory.id, pending=pending, after=after, limit=limit)
    return [row | engine.codec.decode(memory.id, row["payload"]) for row in rows]


def forget(session: Session, scope: Scope, erasure_id: str | None) -> None:
    session.all(SQL["forget_memory"], **vars(scope), id=erasure_id)


def erase(session: Session, erasure: Row) -> None:
    if not erasure["run_id"]:
        session.all(SQL["forget_memory"], **erasure, scope=None)


def _keep_run(session: Session, run_id: str) -> None:
    if not session.one(ENGINE_SQL["keep_run"], run_id=run_id):
        raise Erased(run_id)


def _blocks(engine: Engine, row: Row) -> Blocks:
    blocks: Blocks = engine.codec.decode(row["id"], row["payload"]) if row["payload"] else {}
    return blocks
