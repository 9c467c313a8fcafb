"""Every change to a run: gathered in memory, then saved by one statement that checks that the run is as it was."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, assert_never

from outlast.engine.database import Database, Session
from outlast.engine.rows import DECIDE, MAIL, TIMER, Run, StoredEvent, Task
from outlast.engine.sql import SQL, to_json
from outlast.engine.waking import Wake
from outlast.engine.workflow import (
    FORMAT_VERSION,
    Command,
    End,
    Event,
    Hasten,
    Hook,
    Json,
    NewerFormat,
    OpenWait,
    Queue,
    Record,
    Send,
    SetTimer,
    StartActivity,
    StartChild,
    Workflow,
)
from outlast.schema.upgrades import upgrade


class NoSuchRun(LookupError):
    pass


class Refused(Exception):
    """Nothing was saved: the run has changed since it was read, or the task to finish is no longer ours."""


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

    def __init__(self, run: Run, workflows: Mapping[str, Workflow[Any]]) -> None:
        self._before, self.run, self._workflows = run, replace(run), workflows
        self.events: list[StoredEvent] = []
        self.tasks: list[NewTask] = []
        self.stop_above: str | None = None  # as it was when the change was saved, if that claimed a task
        self._hastened: list[Hasten] = []
        self._held: Json = {}
        self._more: Json = {}  # the optional parts of `outlast.save_change`

    @property
    def _has_ended(self) -> bool:
        return bool(self.run.ended_at) or "ended_by" in self._more

    def append(self, type: str, data: Json, payload: bytes | None = None) -> int:
        run = self.run
        run.sequence += 1
        event = StoredEvent(run.sequence, type, data, run.created_at, payload)  # `save` gives it its time
        run.digest = event.chain(run.digest)
        self.events.append(event)
        return event.sequence

    def call(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            self._add("hooks", {"function": hook.function, "argument": {"run_id": self.run.id, **hook.argument}})

    def finish(self, task: Task) -> None:
        self._more["finish"] = {"name": task.name, "attempt": task.attempt}

    def hold(self, task: Task) -> None:
        """It is saved only while the task is ours, and leaves the task unfinished."""
        self._held = {"name": task.name, "attempt": task.attempt}

    def decide(self) -> None:
        """Fold the events that are new to the run's state, and carry out what the workflow commands."""
        run, events = self.run, self._undecided()
        if not events or self._has_ended:
            return
        workflow = self._workflows[run.workflow]
        state, commands = workflow.fold(run.state, events)
        run.state = workflow.dump(state)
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
        if run.parent and run.status != before.status:
            self._report(run.parent, ended)
        if workflow := self._workflows.get(run.workflow):
            for child in (
                each for event in self.events for each in workflow.notices(run.parent, run.state or {}, event)
            ):
                self._start(child)
        if run.decided < run.sequence and not self._has_ended:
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
        saved = to_json(change | self._more)
        claimed = run.id if any(task.holder for task in self.tasks) else None
        digests = {"was": before.digest, "now": run.digest}
        query = SQL["save_checkpoint" if self._held else "save_change"]
        row = to.one(query, change=saved, payloads=payloads, claimed=claimed, run_id=run.id, **digests, **self._held)
        if row is None:
            raise Refused
        now: datetime = row["saved_at"]
        self.stop_above = row["stop"]
        self.events = [replace(event, at=now) for event in self.events]
        run.ended_at = now if ended else run.ended_at
        waking = (task for task in self.tasks if task.name in row["added"] and not task.holder)
        ours = [Wake(run.id, t.name, t.queue, now + timedelta(seconds=t.delay), now, run.tenant) for t in waking]
        ours += [Wake(run.id, task.name, task.queue, now, now, run.tenant) for task in self._hastened]
        return ours + [Wake(other, name, "workflow", now, now, run.tenant) for other, name in row["elsewhere"]]

    def _add(self, part: str, item: object) -> None:
        self._more.setdefault(part, []).append(item)

    def _send(self, to: str, type: str, data: Json) -> None:
        run, earlier = self.run, len(self._more.get("mail", ()))
        # It sorts as sent. No two changes begin from the same counts.
        name = f"mail:{run.id}:{self._before.sequence:010}:{self._before.decided:010}:{earlier:04}"
        self._add("mail", {"run_id": to, "name": name, "input": {"type": type, "data": data}})

    def _report(self, parent: str, ended: bool) -> None:
        run = self.run
        report: Json = {"child": run.id.rpartition(":")[2], "status": run.status}
        if ended:
            reported = self._workflows[run.workflow].reported
            report |= {
                "stop": run.stop,
                "state": {name: v for name, v in (run.state or {}).items() if name in reported},
            }
        self._send(parent, "child_changed", report)

    def _start(self, child: StartChild) -> None:
        first = StoredEvent(1, "run_started", child.data, self.run.created_at, None)
        id = f"{self.run.id}:{child.name}"
        self._add("children", vars(child) | {"id": id, "digest": first.chain(b"").hex()})

    def _undecided(self) -> list[Event]:
        """One change may decide several times, and must fold no event twice."""
        if self.run.version > FORMAT_VERSION:
            raise NewerFormat
        stored = self._stored_undecided() if self.run.decided < self._before.sequence else []
        return [*stored, *(event for event in self.events if event.sequence > self.run.decided)]

    def _stored_undecided(self) -> list[Event]:
        raise Refused  # they have to be read, under the lock

    def _carry_out(self, command: Command) -> None:
        match command:
            case StartActivity(name, type, queue, max_attempts, input, delay):
                self.tasks.append(NewTask(name, type, queue, input, max_attempts, delay))
            case Hasten(name):
                self._hastened.append(command)
                self.call([Hook("hasten", {"name": name})])
            case OpenWait(signal, type, request, timeout):
                wait = {"signal": signal, "request": request, "timeout": timeout}
                self._add("waits", wait | {"type": type})
                self.tasks.append(NewTask(signal, TIMER, "workflow", {}, 0, timeout))
                self.append("wait_opened", wait)
            case Record(type, data):
                self.append(type, data)
            case StartChild():
                self._start(command)
                self.append("child_started", {"child": command.name})
            case Send(to, type, data):
                self._send(self.run.id + to if to.startswith(":") else to, type, data)
            case SetTimer(type, delay, id):
                self._add("drop", name := f"timer:{type}:{id}" if id else f"timer:{type}")
                self.tasks = [task for task in self.tasks if task.name != name]
                if delay is not None:
                    event = {"type": type, "data": {"id": id} if id else {}}
                    self.tasks.append(NewTask(name, MAIL, "workflow", event, 0, delay))
            case Hook():
                self.call([command])
            case End():
                self.end(command)
            case _:
                assert_never(command)


class LockedChange(Change):
    """Made in a transaction that holds the run's lock, so it can read more, and nothing can get in its way."""

    def __init__(self, session: Session, run_id: str, workflows: Mapping[str, Workflow[Any]]) -> None:
        row = session.one(SQL["lock_run"], run_id=run_id)
        if row is None:
            raise NoSuchRun(run_id)
        super().__init__(Run.of(row), workflows)
        self.session = session
        self.now: datetime = row["now"]

    def is_ending(self) -> bool:
        """Whether it has ended, or will when its recorded events are decided on."""
        run = self.run
        if run.ended_at or run.stalled_at:
            return run.ended_at is not None
        _, commands = self._workflows[run.workflow].fold(run.state, self._undecided())
        return any(isinstance(command, End) for command in commands)

    def receive(self) -> None:
        """Take in the mail and the timers that are due. Each event gains the `time`, since a workflow has no clock."""
        for task in self.session.all(SQL["due_mail"], run_id=self.run.id, now=self.now):
            if task["version"] > FORMAT_VERSION:
                raise NewerFormat
            self._add("drop", task["name"])
            type, data = task["input"]["type"], upgrade(task["input"]["data"], task["version"])
            if type == "cancel_requested":
                self.cancel(data["by"])
            elif not self._has_ended:
                self.append(type, data | {"time": self.now.timestamp()})

    def cancel(self, by: str, payload: bytes | None = None) -> None:
        if self._has_ended:
            return
        run = self.run
        if run.parent:  # which should learn all that was recorded; but a cancel must work where deciding does not
            with suppress(Exception):
                workflow = self._workflows[run.workflow]
                state, _ = workflow.fold(run.state, self._undecided())
                run.state, run.decided = workflow.dump(state), run.sequence
        self.append("cancel_requested", {"by": by}, payload)
        self.end(End("cancelled"))

    def finish(self, task: Task) -> None:
        """Checked now as well as at the save, so that no workflow is asked about a fenced worker's result."""
        if not self.session.one(SQL["held_task"], run_id=task.run_id, name=task.name, attempt=task.attempt):
            raise Refused
        super().finish(task)

    def _stored_undecided(self) -> list[Event]:
        rows = self.session.all(SQL["undecided_events"], run_id=self.run.id, decided=self.run.decided)
        return [Event(row["sequence"], row["type"], upgrade(row["data"], row["version"])) for row in rows]
