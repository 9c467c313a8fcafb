"""Keep a claim alive from a thread of its own, whatever the activity does to the others."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta

import psycopg

from outlast.engine.database import Database
from outlast.engine.rows import Task
from outlast.engine.sql import SQL
from outlast.logs import log_error


@contextmanager
def renewing(database: Database, task: Task, lease: timedelta) -> Iterator[Future[None]]:
    """Yields a future that is set when the task is no longer ours: the run ended, or a rival claimed it."""
    revoked: Future[None] = Future()
    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(lease.total_seconds() / 3):
            try:
                ours = database.one(
                    SQL["renew_lease"], run_id=task.run_id, name=task.name, attempt=task.attempt, lease=lease
                )
            except Exception as error:
                log_error("could not renew a lease", error, run_id=task.run_id, task=task.name)
                continue
            if not ours:
                revoked.set_result(None)
                return

    thread = threading.Thread(target=renew, name="outlast-lease", daemon=True)
    thread.start()
    try:
        yield revoked
    finally:
        finished.set()
        thread.join()  # Lambda would freeze it, and thaw it inside another invocation


def is_held(database: Database, task: Task) -> bool:
    """When the database cannot say, the lease still stands."""
    try:
        return bool(database.one(SQL["held_task"], run_id=task.run_id, name=task.name, attempt=task.attempt))
    except psycopg.OperationalError:
        return True
