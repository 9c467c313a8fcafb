"""Erase a run or a tenant, and delete what is past its retention."""

from outlast.engine.core import Engine
from outlast.engine.database import Database, Row, Session
from outlast.engine.rows import Run
from outlast.engine.runs import new_id
from outlast.tenants import audit
from outlast.tenants.sql import SQL

RUNS_PER_BATCH = 100  # in one transaction
BATCHES = 10  # in one request, or one pass of the sweeper
LEDGER_ROWS_PER_BATCH = 10_000


def find(
    database: Database, *, id: str | None = None, run_id: str | None = None, tenant: str | None = None
) -> Row | None:
    """By its id, by its run, or by the tenant that it is still erasing."""
    return database.one(SQL["find_erasure"], id=id, run_id=run_id, tenant=tenant)


def erase_run(database: Database, run: Run, by: str, *, with_copies: bool) -> None:
    id = new_id("erasure")

    def erase(session: Session) -> None:
        if not session.one(SQL["begin_erasure"], id=id, tenant=run.tenant, run_id=run.id, by=by):
            return
        family: list[str] = []
        # A copy may commit while we wait for its source's lock. None can once we have it.
        while family != (locked := [row["id"] for row in session.all(SQL["lock_with_copies"], run_id=run.id)]):
            family = locked
        session.all(SQL["delete_runs"], id=id, ids=family if with_copies else [run.id])
        session.all(SQL["finish_erasure"], id=id, copies=[] if with_copies else sorted({*family} - {run.id}))
        audit.record(session, by, "run_erased", run.tenant, run_id=run.id, erasure_id=id)

    database.transaction(erase)


def erase_tenant(database: Database, tenant: str, by: str) -> str:
    """Shut the tenant out and make a start. The sweeper does the rest. Returns the erasure's id."""
    new = new_id("erasure")

    def begin(session: Session) -> str:
        session.all(SQL["lock_starts"], tenant=tenant)  # so every run has either committed or will be refused
        if begun := session.one(SQL["find_erasure"], id=None, run_id=None, tenant=tenant):
            return str(begun["id"])
        session.all(SQL["begin_erasure"], id=new, tenant=tenant, run_id=None, by=by)
        session.all(SQL["delete_api_keys"], id=new, tenant=tenant)
        audit.record(session, by, "tenant_erased", tenant, erasure_id=new)
        return new

    _go_on(database, id := database.transaction(begin))
    return id


def go_on_erasing(engine: Engine) -> None:
    _go_on(engine.database, None)


def _go_on(database: Database, id: str | None) -> None:
    def batch(session: Session) -> bool:
        if not (erasure := session.one(SQL["take_tenant_to_erase"], id=id)):
            return False
        if not session.all(SQL["delete_runs_of_a_tenant"], **erasure, limit=RUNS_PER_BATCH)[0]["deleted"]:
            session.all(SQL["lock_spending"], **erasure)
            unnamed = session.all(SQL["unname_ledger"], **erasure, limit=LEDGER_ROWS_PER_BATCH)[0]["count"]
            if unnamed < LEDGER_ROWS_PER_BATCH:
                session.all(SQL["forget_tenant"], **erasure)
                session.all(SQL["finish_erasure"], **erasure, copies=[])
        return True

    all(database.transaction(batch) for _ in range(BATCHES))


def delete_old_runs(engine: Engine) -> None:
    all(engine.database.all(SQL["delete_old_runs"], limit=RUNS_PER_BATCH)[0]["deleted"] for _ in range(BATCHES))


def sweep_prefixes(engine: Engine) -> None:
    for prefix in engine.database.all(SQL["prefixes_to_sweep"], limit=RUNS_PER_BATCH * BATCHES):
        engine.database.all(SQL["prefix_swept"], **prefix, blobs=engine.codec.blobs.delete_all(prefix["owner"]))
