"""Erase a run, an agent or a tenant, and delete what is past its retention."""

from outlast.engine import audit
from outlast.engine.codec import folder_of
from outlast.engine.core import Engine
from outlast.engine.database import Database, Row, Session, load_queries
from outlast.engine.rows import Run
from outlast.engine.runs import new_id
from outlast.features.memory import store
from outlast.loop.feature import load_all

SQL = load_queries("outlast.features.tenants")
RUNS_PER_BATCH = 100  # in one transaction
BATCHES = 10  # in one request, or one pass of the sweeper


def find(database: Database | Session, **by: object) -> Row | None:
    """By its `id`, its `run_id`, its `agent`, or the `tenant` that it is still erasing."""
    return database.one(SQL["find_erasure"], **dict.fromkeys(("id", "run_id", "agent", "tenant")) | by)


def erase_run(
    database: Database, run: Run, by: str, *, with_copies: bool, agent: bytes | None = None, scope: str | None = None
) -> None:
    """For a named agent, `agent` is what to find the erasure by, and `scope` is its memory's."""
    id = new_id("erasure")

    def begin(session: Session) -> None:
        if not session.one(SQL["begin_erasure"], id=id, tenant=run.tenant, run_id=run.id, agent=agent, by=by):
            return
        family: list[str] = []
        # A copy may commit while we wait for its source's lock. None can once we have it.
        while family != (locked := [row["id"] for row in session.all(SQL["lock_with_copies"], run_id=run.id)]):
            family = locked
        copies = sorted({*family} - {run.id})
        session.all(SQL["delete_runs"], id=id, ids=[run.id, *copies] if with_copies else [run.id])
        for copy in copies if with_copies else ():
            while _erase_in_features(session, {"id": id, "tenant": run.tenant, "run_id": copy}):
                pass
        session.all(SQL["note_copies"], id=id, copies=[] if with_copies else copies)
        if scope:
            store.forget(session, store.Scope(run.tenant, scope), id)
        audit.record(session, by, "agent_erased" if agent else "run_erased", run.tenant, run_id=run.id, erasure_id=id)

    database.transaction(begin)
    _go_on(database, id)


def erase_tenant(database: Database, tenant: str, by: str) -> str:
    """Shut the tenant out and make a start. The sweeper does the rest. Returns the erasure's id."""
    new = new_id("erasure")

    def begin(session: Session) -> str:
        session.all(SQL["lock_starts"], tenant=tenant)  # so every run has either committed or will be refused
        if begun := find(session, tenant=tenant):
            return str(begun["id"])
        session.all(SQL["begin_erasure"], id=new, tenant=tenant, run_id=None, agent=None, by=by)
        session.all(SQL["delete_api_keys"], id=new, tenant=tenant)
        audit.record(session, by, "tenant_erased", tenant, erasure_id=new)
        return new

    _go_on(database, id := database.transaction(begin))
    return id


def go_on_erasing(engine: Engine) -> None:
    _go_on(engine.database, None)


def _go_on(database: Database, id: str | None) -> None:
    def batch(session: Session) -> bool:
        if not (erasure := session.one(SQL["take_erasure"], id=id)):
            return False
        delete = SQL["delete_children" if erasure["run_id"] else "delete_runs_of_a_tenant"]
        if session.all(delete, **erasure, limit=RUNS_PER_BATCH)[0]["deleted"]:
            return True
        if not _erase_in_features(session, erasure):
            if not erasure["run_id"]:
                session.all(SQL["forget_tenant"], **erasure)
            session.all(SQL["finish_erasure"], **erasure)
        return True

    for _ in range(BATCHES):
        if not database.transaction(batch):
            break


def _erase_in_features(session: Session, erasure: Row) -> bool:
    """Whether any has more to delete. An erasure with no `run_id` is a whole tenant's."""
    unfinished = [erase for erase in load_all("erases") if erase(session, erasure)]
    return bool(unfinished)


def delete_old_runs(engine: Engine) -> None:
    for _ in range(BATCHES):
        if not engine.database.all(SQL["delete_old_runs"], limit=RUNS_PER_BATCH)[0]["deleted"]:
            break


def sweep_prefixes(engine: Engine) -> None:
    for prefix in engine.database.all(SQL["prefixes_to_sweep"], limit=RUNS_PER_BATCH * BATCHES):
        blobs = engine.codec.blobs.delete_all(folder_of(prefix["place"]), prefix["but"])
        engine.database.all(SQL["prefix_swept"], **prefix, blobs=blobs)
