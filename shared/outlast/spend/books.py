"""The ledger's and the cache's statements, and their upkeep. It needs no Pydantic AI."""

from outlast.engine.core import Engine
from outlast.engine.database import load_queries

SQL = load_queries("outlast.spend")
BATCH = 5000


def mark_lost(engine: Engine) -> None:
    """A reservation that no worker can settle stays at its estimate. Budgets do not wait for this."""
    engine.database.all(SQL["mark_lost"], limit=BATCH)


def drop_expired_answers(engine: Engine) -> None:
    engine.database.all(SQL["drop_expired_answers"], limit=BATCH)
