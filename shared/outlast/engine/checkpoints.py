"""Record events in the middle of an activity."""

from collections.abc import Sequence
from contextlib import suppress

from outlast.engine.change import Change, LockedChange, Refused
from outlast.engine.core import Engine
from outlast.engine.rows import Run, Task
from outlast.engine.sql import SQL
from outlast.engine.workflow import FORMAT_VERSION, Json


def save(engine: Engine, run: Run, task: Task, events: Sequence[tuple[str, Json, bytes | None]]) -> Run:
    """Append and decide, unless the task is no longer ours. No other event of the run may have the first's data."""

    def append(change: Change) -> Run:
        change.hold(task)
        for event in events:
            change.append(*event)
        if change.run.version <= FORMAT_VERSION:
            change.decide()
        return change.run

    def append_once(locked: LockedChange) -> Run:
        """An earlier try may have committed unacknowledged."""
        since = locked.session.all(SQL["read_events"], run_id=run.id, after=run.sequence, through=locked.run.sequence)
        return locked.run if any((row["type"], row["data"]) == events[0][:2] for row in since) else append(locked)

    with suppress(Refused):
        append(change := Change(run, engine.workflows))
        engine.commit(change)
        return change.run
    return engine.change(run.id, append_once)
