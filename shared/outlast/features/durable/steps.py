"""What a step, a sleep, a callback and a child share: how each is known, tried, waited for and failed."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

from pydantic import BaseModel
from pydantic_core import to_json

from outlast.bridge.errors import describe, traceback_of
from outlast.bridge.requests import Halt
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.durable import digest
from outlast.features.durable.entry import Ask, NotNow
from outlast.features.durable.journal import Note
from outlast.features.durable.tasks import FRAME, Frame
from outlast.logs import log_error, show_traceback
from outlast.loop.context import CURRENT_CALL, STEPS_IN_FLIGHT, CallInfo, RetryLater, current_call
from outlast.loop.inner_calls import count_calls_inside
from outlast.loop.outages import backoff
from outlast.loop.state import RETRY
from outlast.loop.step import MAX_FAILURE_CHARS
from outlast.loop.tools import MAX_RETRIES

T = TypeVar("T")
Body: TypeAlias = Callable[[Callable[[], None]], Awaitable[Note]]  # calls its argument just before it acts

MAX_OPEN = 256
MAX_NAME_CHARS = 256


class StepFailed(Exception):
    """A step raised. The exception itself would not last, so this has the name of its class and its text."""

    def __init__(self, step: str, type: str, text: str) -> None:
        super().__init__(step, type, text)
        self.step, self.type, self.text = step, type, text

    def __str__(self) -> str:
        return f"{self.step!r} failed with {self.type}: {self.text}"


class UnstorableResult(Exception):
    pass


@contextmanager
def unstorable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        advice = "Return plain JSON, or annotate the exact type that is returned."
        raise UnstorableResult(f"It ran, but its result cannot be recorded. {advice} {describe(error)[:500]}") from None


def current_frame(caller: str) -> Frame | None:
    """None with no deployment."""
    if (frame := FRAME.get()) and frame.entry.loop is asyncio.get_running_loop():
        return frame
    if frame or STEPS_IN_FLIGHT:
        where = '`@harness.workflow` or a tool with `metadata={"durable": True}`'
        raise RuntimeError(f"`{caller}` must be awaited in a {where}, on that code's own event loop.")
    return None


def failure_note(type: str, text: str) -> Note:
    error = {"type": type, "text": text[:MAX_FAILURE_CHARS]}
    shown = {"failure": {"code": "agent_error", "message": f"{type}: {error['text']}"}}
    return Note({"error": error}, data={"outcome": "failed"}, payload=shown)


def _raised(error: BaseException, earlier: int, retries: int) -> Note:
    type, _, text = describe(error).partition(": ")
    note, pause = failure_note(type, text), None
    if isinstance(error, RetryLater) and earlier < MAX_RETRIES:
        pause = error.after
    elif earlier < retries and not isinstance(error, UnstorableResult):
        pause = backoff(earlier)
    show_traceback(frames := traceback_of(error))
    record = note.record | ({} if pause is None else {"pause": pause})
    return Note(record, data=note.data | {"raised": True}, payload=note.payload | {"traceback": frames})


async def run_plainly(name: str, body: Body, retries: int) -> Json:
    """With no deployment."""
    token = CURRENT_CALL.set(replace(current_call(), key=secrets.token_hex(16)))
    try:
        tries = itertools.count()
        while True:
            try:
                return (await body(lambda: None)).record
            except Exception as error:
                if "pause" not in (record := _raised(error, next(tries), retries).record):
                    raise StepFailed(name, **record["error"]) from error
            await asyncio.sleep(record["pause"])
    finally:
        CURRENT_CALL.reset(token)


def _canonical(value: Any) -> object:
    """The same in every process. What is not data is known only by its class."""
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        return [type(value).__name__, _canonical(_chosen_fields(value))]
    if isinstance(value, dict):
        return sorted(digest(_canonical(key), _canonical(each)) for key, each in value.items())
    if isinstance(value, set | frozenset):
        return sorted(digest(_canonical(each)) for each in value)
    if isinstance(value, list | tuple):
        return [*map(_canonical, value)]
    if isinstance(value, Iterator):
        return "iterator"
    return to_json(value, bytes_mode="base64", fallback=lambda other: type(other).__name__).decode()


def _chosen_fields(value: Any) -> Json:
    """Not those at their defaults, so that a deploy can add one."""
    if isinstance(value, BaseModel):
        held, defaults = dict(value), {name: each.default for name, each in type(value).model_fields.items()}
    else:
        defaults = {each.name: each.default for each in fields(value)}
        held = {name: getattr(value, name, None) for name in defaults if not name.startswith("_")}
    return {
        name: v
        for name, v in held.items()
        if not (type(v) is type(default := defaults.get(name, ...)) and v == default)
    }


class Call:
    """One `await` of durable code. It is known by what it is in, its name and its arguments; repeats are counted."""

    def __init__(self, frame: Frame, kind: str, name: str, arguments: object = ()) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS):
            raise ValueError(f"A step, a sleep or a wait needs a name, of 1 to {MAX_NAME_CHARS} characters.")
        self.frame, self.entry, self.kind, self.name = frame, frame.entry, kind, name
        self.known_as = digest(frame.id, kind, name)
        same = digest(self.known_as, _canonical(arguments))
        frame.repeats[same] += 1
        self.id = digest(same, frame.repeats[same])
        self._for_a_retry_to_forget: list[str] = []
        frame.failures.note_step()

    def fresh_name(self) -> str:
        """No other in this run has it, since each record moves the run on."""
        journal = self.entry.journal
        return f"{journal.run.sequence}p{journal.owner}".removesuffix("p")

    def note_failure(self) -> None:
        self.frame.failures.note(self._for_a_retry_to_forget)

    async def read(self, reader: Callable[[], T]) -> T:
        try:
            return reader()
        except Exception as error:
            why = f"The result of {self.name!r} does not fit its type. Roll the deploy back, or mend the type."
            cause = describe(error)[:500]
        return cast(T, await self.entry.hold(self.frame, f"{why} {cause}"))

    async def run(self, body: Body, retries: int = 0, *, inline: bool = False) -> Json:
        for earlier in itertools.count():
            work = partial(self._work, body, earlier, retries, inline)
            ask = Ask(f"{self.id}.{earlier}", self.name, None if earlier else self.known_as, work, self.id)
            record = await self.entry.ask(self.frame, ask)
            self._for_a_retry_to_forget += [ask.id, *record.get("after", ())]
            if "pause" not in record:
                break
            why = replace(failure_note(**record["error"]), data={"waiting_for": RETRY, "retry_after": record["pause"]})
            await Call(self.frame, f"pause {ask.id}", self.name).sleep(record["pause"], why)
        return self._or_raise(record)

    async def _work(self, body: Body, earlier: int, retries: int, inline: bool, frame: Frame) -> Note:
        step, task = self.entry.step, asyncio.current_task()
        outer = CURRENT_CALL.get(None) or CallInfo(**vars(step.info), key="", step=0, **step.offered.call_info)
        CURRENT_CALL.set(replace(outer, key=self.id))
        count_calls_inside()
        begin = partial(self.entry.begin_step, frame, is_inline=self.frame.inline)
        frame.inline |= inline
        try:
            async with asyncio.timeout(seconds := step.harness.tool_timeout) as frame.timeout:
                return await body(begin)
        except Halt as halt:  # a budget has refused an agent inside it
            self.entry.ending = Outcome(halt.type, dict(halt.data))
            raise NotNow from None
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError) and (frame.is_over or (task and task.cancelling()))
            if is_cancelled or isinstance(error, NotNow | GeneratorExit):
                raise
            log_error("a step raised", error, run_id=step.info.run_id)
            if frame.timeout and frame.timeout.expired():
                error = TimeoutError(f"it passed `tool_timeout` ({seconds:g} s), so its outcome is unknown")
            note = _raised(error, earlier, 0 if self.frame.inline else retries)
            return replace(note, record=note.record | {"after": frame.failures.records})
        finally:
            frame.timeout = None

    async def sleep(self, seconds: float, why: Note | None = None) -> None:
        def open(earlier: Json | None) -> Note:
            now = self.entry.step.engine.now().timestamp()
            until = earlier["until"] if earlier else now + seconds
            note = why or Note({})
            return replace(note, record={"until": until}, data=note.data | {"timeout": max(0, round(until - now, 3))})

        await self.wait(open, lambda opened, ended_by: Note({"slept": True}))

    async def wait(
        self,
        open: Callable[[Json | None], Note],
        take: Callable[[Json, int], Note],
        then: Callable[[str, Json], Awaitable[None]] | None = None,
    ) -> Json:
        """It is opened again, from its earlier record, if it turns out not to be open, as in a retried run."""
        if self.frame.inline:
            raise RuntimeError(
                f"{self.name!r} cannot be waited for inside an agent that was not added to the harness,"
                " whose model would be asked again afterwards. Add that agent."
            )
        opened = None
        for earlier in itertools.count():
            id, known_as = f"{self.id}.{earlier}", None if earlier else self.known_as
            try:
                ask = Ask(f"{id}.opened", self.name, known_as, make=partial(self._open, open, id, opened))
                self._for_a_retry_to_forget = [ask.id]
                opened = self._or_raise(await self.entry.ask(self.frame, ask))
                if then:
                    await then(id, opened)
                self._for_a_retry_to_forget = [id]
                record = await self.entry.ask(self.frame, Ask(id, self.name, take=partial(self._take, take, opened)))
            finally:
                self.entry.drop(id, self.name)
            if "again" not in record:
                break
        return self._or_raise(record)

    def _open(self, open: Callable[[Json | None], Note], id: str, earlier: Json | None) -> Note:
        if len(self.entry.journal.facts.open_steps) >= MAX_OPEN:
            return failure_note(
                "RuntimeError", f"A run waits for {MAX_OPEN} things at once. Use an `asyncio.Semaphore`."
            )
        if "error" in (note := open(earlier)).record:
            return note
        return replace(
            note,
            type="step_opened",
            data=note.data | {"step": id, "waits_for": self.kind.split()[0].replace("agent", "child")},
        )

    def _take(self, take: Callable[[Json, int], Note], opened: Json, ended_by: int | None) -> Note:
        return take(opened, ended_by) if ended_by else Note({"again": True}, data={"outcome": "reopened"})

    def _or_raise(self, record: Json) -> Json:
        if "error" in record:
            self.note_failure()
            raise StepFailed(self.name, **record["error"])
        return record
