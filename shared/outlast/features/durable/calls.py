"""`step`, `sleep` and `wait_for`."""

import asyncio
import inspect
import secrets
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, overload

from pydantic import TypeAdapter
from pydantic_core import to_json

from outlast import typed
from outlast.bridge.errors import describe
from outlast.bridge.messages import json_size
from outlast.engine import history
from outlast.engine.workflow import Json
from outlast.features.durable import CALLBACK, alias_of
from outlast.features.durable.entry import NotNow
from outlast.features.durable.journal import Note
from outlast.features.durable.steps import Call, current_frame, failure_note, run_plainly, unstorable
from outlast.features.durable.tasks import FRAME
from outlast.loop.function import annotation_of
from outlast.loop.limits import YEAR_SECONDS
from outlast.loop.tools import MAX_RETRIES
from outlast.loop.user_code import call as call_hook
from outlast.schemas import misfit

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@overload
async def step(name: str, fn: Callable[[*Arguments], Awaitable[T]], *args: *Arguments, retries: int = 0) -> T: ...


@overload
async def step(name: str, fn: Callable[[*Arguments], T], *args: *Arguments, retries: int = 0) -> T: ...


async def step(name: str, fn: Callable[[*Arguments], Any], *args: *Arguments, retries: int = 0) -> Any:
    """Call `fn`, sync or async, and record its result. In later entries that is read back. Raises `StepFailed`."""
    if not callable(fn):
        raise TypeError("Pass `step` the function and its arguments, as in `step(name, fn, 1)`, and not `fn(1)`.")
    if type(retries) is not int or not 0 <= retries <= MAX_RETRIES:
        raise ValueError(f"`retries` must be from 0 to {MAX_RETRIES}.")
    returns = annotation_of(fn, "return")
    typed.adapter(returns)  # so that a type that cannot be stored is refused before anything is done

    async def body(begin: Callable[[], None], max_bytes: int = 0) -> Note:
        def call() -> Any:
            begin()
            return fn(*args)

        result = await _called(call, is_async=inspect.iscoroutinefunction(fn))
        with unstorable():
            stored = typed.dump(result, returns)
            if 0 < max_bytes < json_size(stored):
                raise ValueError(f"it is over `max_result_bytes` ({max_bytes:,})")
        return Note({"result": stored})

    if not (frame := current_frame("step")):
        return typed.load((await run_plainly(name, body, retries))["result"], returns)
    call = Call(frame, "step", name, args)
    record = await call.run(partial(body, max_bytes=frame.entry.step.harness.max_result_bytes), retries)
    return await call.read(lambda: typed.load(record["result"], returns))


async def _called(call: Callable[[], Any], *, is_async: bool) -> Any:
    frame = FRAME.get()
    if is_async:
        return await call()
    with frame.running_a_thread() if frame else nullcontext():
        result = await asyncio.to_thread(call)
    if not inspect.isawaitable(result):
        return result
    if frame and frame.is_unwanted:
        getattr(result, "close", bool)()
        raise NotNow
    return await result


async def sleep(name: str, duration: float | timedelta) -> None:
    """Wait, with no worker, for some seconds or a `timedelta`: a year at most."""
    seconds = _seconds("duration", duration)
    if frame := current_frame("sleep"):
        await Call(frame, "sleep", name).sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def wait_for(
    name: str, type: type[T], *, timeout: float | timedelta, notify: Callable[[str], object] | None = None
) -> T:
    """Wait for an answer of this type, or raise `TimeoutError`. `notify` is a step that gets the URL to post it to."""
    seconds, reader = _seconds("timeout", timeout), TypeAdapter(type)
    if not (frame := current_frame("wait_for")):
        raise RuntimeError("`wait_for` needs a deployment, which takes the answer. In a test, use `outlast_deploy`.")
    call, journal, here = Call(frame, CALLBACK, name), frame.entry.journal, frame.entry.step
    schema = reader.json_schema()

    def open(earlier: Json | None) -> Note:
        signal = f"{CALLBACK}:{alias_of(here.task.salt, name)}:{call.fresh_name()}"
        token = secrets.token_urlsafe(32)
        url = f"{here.worker.api_url.rstrip('/')}/v1/links/{here.info.run_id}/{signal}/result?token={token}"
        question = {"tool": name, "arguments": {}, "schema": schema, "callback_token": token}
        return Note({"url": url}, data={"signal": signal, "timeout": seconds}, payload=question)

    async def tell(id: str, opened: Json) -> None:
        async def send() -> None:
            if notify and "signal" in journal.facts.open_steps.get(id, ()):  # else it came early, or in a retried run
                await call_hook(notify, opened["url"])

        await Call(frame, f"notify {id}", f"{name}: notify").run(partial(_without_a_result, send))

    def take(opened: Json, ended_by: int) -> Note:
        event, answer = history.event_at(here.engine, here.info.run_id, ended_by)
        if event.type == "wait_expired":
            return Note({"expired": True}, data={"outcome": "expired"})
        if "error" in answer:
            return failure_note("error", answer["error"])
        try:
            if fault := misfit(schema, answer["result"], trusted=True):  # it came early
                raise ValueError(fault["message"])
            reader.validate_json(to_json(answer["result"]))
        except Exception as error:  # such as a validator's, which the api cannot run
            return replace(failure_note("ValidationError", describe(error)), record={"again": True})
        return Note({"answer": answer["result"]})

    record = await call.wait(open, take, tell if notify else None)
    if "expired" in record:
        call.note_failure()
        raise TimeoutError(f"No answer to {name!r} came in {seconds:g} s.")
    return await call.read(lambda: reader.validate_json(to_json(record["answer"])))


async def _without_a_result(work: Callable[[], Awaitable[None]], begin: Callable[[], None]) -> Note:
    begin()
    await work()
    return Note({"result": None})


def _seconds(name: str, time: float | timedelta) -> float:
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not seconds <= YEAR_SECONDS:
        raise ValueError(f"`{name}` is a year at most.")
    return max(0, seconds)
