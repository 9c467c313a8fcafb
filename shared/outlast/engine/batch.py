"""Several steps in one invocation, each under a lease of its own and on a thread of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import psycopg

from outlast.engine.worker import Worker
from outlast.logs import logger

Message = TypeVar("Message")

BLOCKED_SECONDS = 5


def run_together(
    worker: Worker,
    messages: Sequence[Message],
    task_in: Callable[[Message], tuple[str, str]],
    seconds_left: Callable[[], float],
) -> list[Future[None]]:
    """It returns once all are done, or have been handed on to be done alone. One that cannot be read fails alone."""
    give_up = Future[None]()

    def take(message: Message) -> None:
        worker.run_shared(*task_in(message), seconds_left, give_up)

    with ThreadPoolExecutor(len(messages), "outlast-batch") as threads:
        steps = [threads.submit(take, message) for message in messages]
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
