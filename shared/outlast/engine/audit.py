"""Who did what, and when. An entry commits together with its deed, and holds only ids and numbers."""

from outlast.engine.database import Database, Session
from outlast.engine.sql import SQL, to_json
from outlast.engine.workflow import Hook


def entry(by: str, action: str, tenant: str | None, **details: object) -> Hook:
    return Hook("audit", {"by": by, "action": action, "tenant": tenant, "details": details})


def record(session: Session | Database, by: str, action: str, tenant: str | None, **details: object) -> None:
    session.all(SQL["audit"], entry=to_json(entry(by, action, tenant, **details).argument))
