"""Workflow tasks: fire a timer, take in mail, and decide on new events. Each is one transaction, with no lease."""

from contextlib import suppress

import psycopg

from outlast.engine.change import LockedChange, NoSuchRun
from outlast.engine.core import Engine
from outlast.engine.rows import DECIDE, MAIL, TIMER
from outlast.engine.sql import SQL
from outlast.engine.waking import Wake
from outlast.engine.workflow import FORMAT_VERSION, NewerFormat
from outlast.logs import log_error

FAILURES_BEFORE_STALL = 5


def run_workflow_task(engine: Engine, run_id: str, name: str) -> None:
    def run(locked: LockedChange) -> list[Wake]:
        task = locked.session.one(SQL["find_task"], run_id=run_id, name=name)
        if task is None or locked.run.version > FORMAT_VERSION:
            return []
        if locked.run.ended_at:  # mail that was sent just as it ended
            locked.session.all(SQL["drop_tasks"], run_id=run_id)
            return []
        if task["due_at"] > locked.now:
            return [Wake(run_id, name, "workflow", task["due_at"], locked.now, locked.run.tenant)]
        if task["type"] == TIMER:
            locked.close_wait(name, "wait_expired", {})
            return []
        if task["type"] == MAIL:
            locked.receive()
        _decide(locked)
        return []

    with suppress(NoSuchRun, NewerFormat):
        try:
            early = engine.change(run_id, run)
        except _DecideFailed as failure:
            log_error("could not decide", failure.__cause__ or failure, run_id=run_id)
            early = engine.change(run_id, _count_failure)
        engine.waker.wake(early)


class _DecideFailed(Exception):
    pass


def _decide(locked: LockedChange) -> None:
    try:
        locked.decide()
    except psycopg.OperationalError:
        raise  # the database's trouble, not this run's
    except Exception as error:
        raise _DecideFailed from error


def _count_failure(locked: LockedChange) -> list[Wake]:
    """Try again soon; after a few failures mark the run stalled and try hourly."""
    locked.receive()
    rows = locked.session.all(
        SQL["count_decide_failure"], run_id=locked.run.id, name=DECIDE, stall_after=FAILURES_BEFORE_STALL
    )
    return [Wake(**row) for row in rows]
