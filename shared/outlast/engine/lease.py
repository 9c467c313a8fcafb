"""Keep a worker's claim alive from a thread of its own, whatever the activity does to the others."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import timedelta
from typing import Self

from outlast.engine.database import Database
from outlast.engine.rows import Task
from outlast.engine.sql import SQL
from outlast.logs import log_error


class Renewer:
    """Lasts one invocation, over however many chained tasks."""

    def __init__(self, database: Database, lease: timedelta) -> None:
        self._database, self._lease = database, lease
        self._held: tuple[Task, Future[None]] | None = None
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="outlast-lease", daemon=True)

    def hold(self, task: Task) -> Future[None]:
        """The future is set when the task is no longer ours: the run ended, or a rival claimed it."""
        self._held = task, Future()
        return self._held[1]

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()  # Lambda would freeze it, and thaw it inside another invocation

    def _renew(self) -> None:
        while not self._finished.wait(self._lease.total_seconds() / 3):
            if not self._held or self._held[1].done():
                continue
            task, revoked = self._held
            try:
                if not self._database.one(SQL["renew_lease"], **_claim(task), lease=self._lease):
                    revoke(revoked)
            except Exception as error:
                log_error("could not renew a lease", error, run_id=task.run_id, task=task.name)


def revoke(revoked: Future[None]) -> None:
    with suppress(InvalidStateError):  # another thread has
        revoked.set_result(None)


def may_go_on(database: Database, task: Task) -> bool:
    """Whether the task is still ours, and no stop is in force above its run."""
    return stop_of(database, task) is None


def stop_of(database: Database, task: Task) -> str | None:
    """As a claim's, or `cancelled` if the task is no longer ours."""
    row = database.one(SQL["held_task"], **_claim(task))
    return row["stop"] if row else "cancelled"


def _claim(task: Task) -> dict[str, object]:
    return {"run_id": task.run_id, "name": task.name, "attempt": task.attempt}
