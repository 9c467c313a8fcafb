"""The engine's parts, and the transaction in which a run changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from outlast.engine.codec import Codec
from outlast.engine.database import Database, Session
from outlast.engine.locked_run import LockedRun
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.waking import Wake, Waker
from outlast.engine.workflow import Workflow

T = TypeVar("T")


@dataclass(frozen=True)
class Engine:
    """For one thread, as a Lambda has one invocation at a time."""

    database: Database
    codec: Codec
    waker: Waker
    workflows: Mapping[str, Workflow[Any]]
    observe: Callable[[Run, Sequence[StoredEvent]], None] = lambda run, events: None  # told of what has committed

    def change(
        self, run_id: str, edit: Callable[[LockedRun], T], before: Callable[[Session], object] | None = None
    ) -> T:
        """Lock the run, edit it, commit, and only then wake the tasks that the edit caused."""

        def work(session: Session) -> tuple[LockedRun, T, list[Wake]]:
            if before:
                before(session)
            locked = LockedRun(session, run_id)
            return locked, edit(locked), locked.save()

        locked, result, wakes = self.database.transaction(work)
        self.waker.wake(wakes)
        self.observe(locked.run, locked.events)
        return result
