"""Repair lost wake-ups and dead workers' leases."""

from dataclasses import dataclass

from outlast.engine.core import Engine
from outlast.engine.sql import SQL
from outlast.engine.waking import Wake

BATCH = 500
MAX_BATCHES = 10


@dataclass(frozen=True)
class Swept:
    woken: int
    stalled: int
    queue_age: int  # seconds for which the oldest due task has waited for a worker


def sweep(engine: Engine) -> Swept:
    """One bounded pass, oldest first. Each task backs off, so a backlog does not multiply messages."""
    woken = 0
    for _ in range(MAX_BATCHES):
        rows = engine.database.all(SQL["sweep_tasks"], limit=BATCH)
        engine.waker.wake(Wake(**row) for row in rows)
        woken += len(rows)
        if len(rows) < BATCH:
            break
    return Swept(woken, **engine.database.all(SQL["health"])[0])


def forget_messages(engine: Engine) -> None:
    """Have the next sweep wake every task that no worker holds. For queues that were emptied."""
    engine.database.all(SQL["forget_messages"])
