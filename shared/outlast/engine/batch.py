"""Several steps in one invocation, each under a lease of its own and on a thread of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import psycopg

from outlast.engine.worker import Worker
from outlast.logs import logger

BLOCKED_SECONDS = 5


def run_together(
    worker: Worker, tasks: Sequence[Callable[[], tuple[str, str]]], seconds_left: Callable[[], float]
) -> list[Future[None]]:
    """Each gives its run and name. It returns once all are done, or have been handed on to be done alone."""
    give_up = Future[None]()

    def take(task: Callable[[], tuple[str, str]]) -> None:
        worker.run_shared(*task(), seconds_left, give_up)

    with ThreadPoolExecutor(len(tasks), "outlast-batch") as threads:
        steps = [threads.submit(take, task) for task in tasks]
        while wait(steps, BLOCKED_SECONDS).not_done:
            if _is_blocked(worker):
                logger.warning("user code is blocking a batch's event loop, so each of its steps is taken again alone")
                give_up.set_result(None)
                break
    return steps


def _is_blocked(worker: Worker) -> bool:
    """Not by a wait for the database, which would be no shorter elsewhere."""
    answered = worker.activities.ping()
    if wait([answered], BLOCKED_SECONDS).done:
        return False
    with suppress(psycopg.Error):
        worker.engine.now()
        return not wait([answered], BLOCKED_SECONDS / 5).done
    return False
