"""Every change to a run: gathered in memory, then saved by one statement that checks that the run is as it was."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, assert_never

from outlast.engine.database import Database, Session
from outlast.engine.rows import DECIDE, TIMER, Run, StoredEvent, Task
from outlast.engine.sql import SQL, to_json
from outlast.engine.waking import Wake
from outlast.engine.workflow import (
    FORMAT_VERSION,
    Command,
    End,
    Event,
    Json,
    OpenWait,
    Queue,
    Record,
    StartActivity,
    Workflow,
)


class NoSuchRun(LookupError):
    pass


class Refused(Exception):
    """Nothing was saved: the run has changed since it was read, or the task to finish is no longer ours."""


@dataclass(frozen=True)
class Hook:
    """A feature's SQL, run as `outlast.<function>(<argument>)` in the same commit as a change."""

    function: str
    argument: Json


@dataclass
class NewTask:
    name: str
    type: str
    queue: Queue
    input: Json
    max_attempts: int
    delay: float
    holder: str | None = None
    lease: float | None = None


class Change:
    """Times in it are relative, since only the database knows when it is saved."""

    def __init__(self, run: Run) -> None:
        self._before, self.run = run, replace(run)
        self.events: list[StoredEvent] = []
        self.tasks: list[NewTask] = []
        self._more: Json = {}  # the optional parts of `outlast.save_run`

    def append(self, type: str, data: Json, payload: bytes | None = None) -> int:
        run = self.run
        run.sequence += 1
        event = StoredEvent(run.sequence, type, data, run.created_at, payload)  # `save` gives it its time
        run.digest = event.chain(run.digest)
        self.events.append(event)
        return event.sequence

    def call(self, hooks: Iterable[Hook]) -> None:
        self._more.setdefault("hooks", []).extend(map(vars, hooks))

    def finish(self, task: Task) -> None:
        self._more["finish"] = {"name": task.name, "attempt": task.attempt}

    def decide(self, workflows: Mapping[str, Workflow[Any]]) -> None:
        """Fold the events that are new to the run's state, and carry out what the workflow commands."""
        run, events = self.run, [*self._undecided(), *self.events]
        if not events or run.ended_at:
            return
        workflow = workflows[run.workflow]
        state, commands = workflow.fold(run.state, events)
        run.state = workflow.state.dump_python(state, mode="json", exclude_defaults=True)
        run.status = "suspended" if workflow.is_suspended(state) else "running"
        for command in commands:
            self._carry_out(command)
        # What the commands recorded is the workflow's own doing, so it has nothing to decide on there.
        run.decided, run.stalled_at = run.sequence, None

    def close_wait(self, signal: str, type: str, data: Json, payload: bytes | None = None) -> None:
        self._more["close"] = {"signal": signal, "by": self.append(type, {"signal": signal, **data}, payload)}
        self.run.status = "running"

    def end(self, end: End) -> None:
        run = self.run
        self._more["ended_by"] = self.append("run_ended", {"status": end.status, "stop": end.stop})
        run.status, run.stop, run.result, run.stalled_at = end.status, end.stop, end.result, None
        self.tasks.clear()

    def save(self, to: Session | Database) -> list[Wake]:
        """Returns the wake-ups to send once it has committed."""
        run, before, ended = self.run, self._before, "ended_by" in self._more
        if not (self.events or self._more or run.decided > before.decided):
            return []
        if run.decided < run.sequence and not ended:
            self.tasks.append(NewTask(DECIDE, DECIDE, "workflow", {}, 0, 0))
        change = {
            name: getattr(run, name) for name in ("id", "status", "stop", "result", "state", "sequence", "decided")
        }
        change |= {
            "version": FORMAT_VERSION,
            "decided_before": before.decided,
            "events": [{"sequence": event.sequence, "type": event.type, "data": event.data} for event in self.events],
            "tasks": [vars(task) for task in self.tasks],
        }
        payloads = [event.payload for event in self.events]
        row = to.one(
            SQL["save_run"], change=to_json(change | self._more), was=before.digest, now=run.digest, payloads=payloads
        )
        if row is None:
            raise Refused
        now: datetime = row["saved_at"]
        self.events = [replace(event, at=now) for event in self.events]
        run.ended_at = now if ended else run.ended_at
        waking = (task for task in self.tasks if task.name in row["added"] and not task.holder)
        return [Wake(run.id, t.name, t.queue, now + timedelta(seconds=t.delay), now, run.tenant) for t in waking]

    def _undecided(self) -> list[Event]:
        if self._before.decided < self._before.sequence:
            raise Refused  # they have to be read, under the lock
        return []

    def _carry_out(self, command: Command) -> None:
        match command:
            case StartActivity(name, type, queue, max_attempts, input, delay):
                self.tasks.append(NewTask(name, type, queue, input, max_attempts, delay))
            case OpenWait(signal, type, request, timeout):
                wait = {"signal": signal, "request": request, "timeout": timeout}
                self._more.setdefault("waits", []).append(wait | {"type": type})
                self.tasks.append(NewTask(signal, TIMER, "workflow", {}, 0, timeout))
                self.append("wait_opened", wait)
            case Record(type, data):
                self.append(type, data)
            case End():
                self.end(command)
            case _:
                assert_never(command)


class LockedChange(Change):
    """Made in a transaction that holds the run's lock, so it can read more, and nothing can get in its way."""

    def __init__(self, session: Session, run_id: str) -> None:
        row = session.one(SQL["lock_run"], run_id=run_id)
        if row is None:
            raise NoSuchRun(run_id)
        super().__init__(Run.of(row))
        self.session = session
        self.now: datetime = row["now"]

    def is_ending(self, workflows: Mapping[str, Workflow[Any]]) -> bool:
        """Whether it has ended, or will when its recorded events are decided on."""
        run = self.run
        if run.ended_at or run.stalled_at:
            return run.ended_at is not None
        _, commands = workflows[run.workflow].fold(run.state, self._undecided())
        return any(isinstance(command, End) for command in commands)

    def finish(self, task: Task) -> None:
        """Checked now as well as at the save, so that no workflow is asked about a fenced worker's result."""
        if not self.session.one(SQL["held_task"], run_id=task.run_id, name=task.name, attempt=task.attempt):
            raise Refused
        super().finish(task)

    def _undecided(self) -> list[Event]:
        rows = self.session.all(SQL["undecided_events"], run_id=self.run.id, decided=self._before.decided)
        return [Event(**row) for row in rows]
