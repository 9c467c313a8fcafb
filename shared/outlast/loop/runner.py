"""Run user code where it cannot hold up the worker: on an event loop in a thread of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from pydantic_ai import Agent

from outlast.bridge.holding import Holder
from outlast.bridge.sessions import Sessions

P = ParamSpec("P")
T = TypeVar("T")

STOP_GRACE_SECONDS = 0.5
CLOSE_SECONDS = 10


class Overran(Exception):
    """The work was given up on, at its timeout or because it was revoked."""


class _Threads(ThreadPoolExecutor):
    """Knows what is still running, because a thread cannot be cancelled."""

    def __init__(self) -> None:
        super().__init__(32, thread_name_prefix="outlast-sync")
        self.running: set[Future[Any]] = set()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self.track(super().submit(fn, *args, **kwargs))

    def track(self, future: Future[T]) -> Future[T]:
        self.running.add(future)
        future.add_done_callback(self.running.discard)
        return future


class Runner:
    """The loop lasts as long as the worker, so models keep their connections between steps."""

    def __init__(self) -> None:
        self.sessions, self.holder = Sessions(), Holder()
        self._threads = _Threads()
        self._loop = asyncio.SelectorEventLoop()  # and no other, since durable code looks inside it
        self._loop.set_default_executor(self._threads)
        threading.Thread(target=self._serve, name="outlast-agent", daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        return any(not future.done() for future in tuple(self._threads.running))

    def run(
        self,
        work: Coroutine[Any, Any, T],
        timeout: float,
        revoked: Future[None] | None = None,
        more_time: Callable[[], float] = float,
    ) -> T:
        finished: Future[T] = self._threads.track(Future())

        async def guarded() -> None:
            try:
                with Agent.using_thread_executor(self._threads):
                    finished.set_result(await work)
            except Exception as error:
                finished.set_exception(error)
            except BaseException as error:  # a cancellation, or a tool that called sys.exit
                finished.set_exception(RuntimeError(f"the step was ended by {type(error).__name__}"))

        task = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        watched: list[Future[Any]] = [finished, revoked] if revoked else [finished]
        if not wait(watched, timeout, FIRST_COMPLETED).done:
            wait(watched, more_time(), FIRST_COMPLETED)
        if finished.done():
            return finished.result()
        task.cancel()
        wait(tuple(self._threads.running), STOP_GRACE_SECONDS)
        raise Overran

    def ping(self) -> Future[None]:
        answered = Future[None]()
        self._loop.call_soon_threadsafe(answered.set_result, None)
        return answered

    def release(self) -> None:
        """Close the agent that is held, if one is."""
        if self.holder.is_holding:
            with suppress(Overran):
                self.run(self.holder.release(), CLOSE_SECONDS)

    def close(self) -> None:
        closing = asyncio.run_coroutine_threadsafe(self.sessions.close(), self._loop)
        wait([closing], STOP_GRACE_SECONDS if self.is_stuck else CLOSE_SECONDS)
        closing.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))

    def _serve(self) -> None:
        while True:
            try:
                self._loop.run_forever()
            except SystemExit:  # asyncio lets it out of a task, and it must not end the loop
                continue
            self._loop.close()
            return
