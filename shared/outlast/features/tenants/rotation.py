"""Move data keys to the present master key, a batch at each sweep."""

from outlast.engine import audit
from outlast.engine.core import Engine
from outlast.engine.sql import SQL

REWRAP_BATCH = 500


def rotate_master_key(engine: Engine) -> None:
    """The audit entry tells the operator that the earlier master keys can go."""
    keyring, master = engine.codec.keyring, engine.codec.keyring.master.id
    if keyring.rewrap(REWRAP_BATCH) and not engine.database.all(SQL["keys_to_rewrap"], master=master, limit=1):
        audit.record(engine.database, "sweeper", "master_key_rotated", None, master_key=master)
