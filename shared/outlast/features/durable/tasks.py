"""The asyncio tasks of durable code, and whether any of them can still get further by itself."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from outlast.features.durable.failures import Failures

if TYPE_CHECKING:
    from outlast.features.durable.entry import Entry

GRACE_SECONDS = 1  # for a task that waits on anything but a step or another task
MAX_SPINS = 100
# Not `Event.wait`, in which anyio waits for a socket.
_FOR_OTHER_TASKS = ("_wait", "acquire", "get", "put", "join", "__aexit__", "_aexit")


class Answer(asyncio.Future[Any]):
    """Only the entry resolves it."""


@dataclass(eq=False)
class Frame:
    """One execution of the function, or of a step's body."""

    entry: "Entry"
    id: str
    depth: int = 0
    inline: bool = False  # it is in an agent that was not added, whose model another entry would ask again
    repeats: Counter[str] = field(default_factory=Counter)
    answers: set[Answer] = field(default_factory=set)  # that it waits for
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    timeout: asyncio.Timeout | None = None  # which runs only while it does work of its own
    is_over: bool = False
    in_a_thread: bool = False  # which cannot be stopped
    is_unwanted: bool = False  # whoever asked for it has been cancelled
    failures: Failures = field(default_factory=Failures)
    _awake: dict[asyncio.Task[Any], float | None] = field(default_factory=dict)  # with the end of its grace

    def track(self, task: asyncio.Task[Any]) -> None:
        self.tasks.add(task)
        self.failures.note_birth(task)
        self._awake[task] = None
        task.add_done_callback(self._forget)

    @contextmanager
    def running_a_thread(self) -> Iterator[None]:
        self.in_a_thread = True
        try:
            yield
        finally:
            self.in_a_thread = False

    def grace_left(self) -> float:
        """For which a task may yet come back from something else."""
        now, latest = time.monotonic(), 0.0
        for task, until in [*self._awake.items()]:
            if waiter := _blocking(task):
                del self._awake[task]
                waiter.add_done_callback(lambda _, task=task: self._wake(task))  # type: ignore[misc]
            else:
                self._awake[task] = until = until or now + GRACE_SECONDS
                latest = max(latest, until)
        return max(0, latest - now)

    def _wake(self, task: asyncio.Task[Any]) -> None:
        if not task.done():
            self._awake[task] = None

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        self._awake.pop(task, None)
        self.entry.news.set()


FRAME: ContextVar[Frame | None] = ContextVar("outlast_frame", default=None)


def track_tasks(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
    frame = options["context"].get(FRAME) if options.get("context") else FRAME.get()
    if frame and not frame.is_over:
        frame.track(task)
    return task


async def let_others_run() -> None:
    """Until the loop has nothing left to do at once. A task looks blocked while the callback that wakes it is due."""
    loop: Any = asyncio.get_running_loop()
    for _ in range(MAX_SPINS):
        if not loop._ready:
            return
        await asyncio.sleep(0)


def _blocking(task: Any) -> asyncio.Future[Any] | None:
    """What the task waits on, if only a step or another task can end that."""
    waiter: asyncio.Future[Any] | None = task._fut_waiter
    if waiter is None or waiter.done():
        return None
    if all(isinstance(each, Answer | asyncio.Task) or each.done() for each in getattr(waiter, "_children", [waiter])):
        return waiter
    coroutine = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    frame = getattr(coroutine, "cr_frame", None)
    is_asyncios = frame and frame.f_globals.get("__package__") == "asyncio"
    return waiter if frame and is_asyncios and frame.f_code.co_name in _FOR_OTHER_TASKS else None
