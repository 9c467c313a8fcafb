"""Who did what, and when. An entry commits together with its deed, and holds only ids and numbers."""

from outlast.engine.core import Engine
from outlast.engine.database import Database, Session
from outlast.engine.sql import SQL as ENGINE_SQL
from outlast.engine.sql import to_json
from outlast.engine.workflow import Hook
from outlast.tenants.sql import SQL

REWRAP_BATCH = 500


def entry(by: str, action: str, tenant: str | None, **details: object) -> Hook:
    return Hook("audit", {"by": by, "action": action, "tenant": tenant, "details": details})


def record(session: Session | Database, by: str, action: str, tenant: str | None, **details: object) -> None:
    session.all(SQL["audit"], entry=to_json(entry(by, action, tenant, **details).argument))


def rotate_master_key(engine: Engine) -> None:
    """The entry tells the operator that the earlier master keys can go."""
    keyring, master = engine.codec.keyring, engine.codec.keyring.master.id
    if keyring.rewrap(REWRAP_BATCH) and not engine.database.all(ENGINE_SQL["keys_to_rewrap"], master=master, limit=1):
        record(engine.database, "sweeper", "master_key_rotated", None, master_key=master)
