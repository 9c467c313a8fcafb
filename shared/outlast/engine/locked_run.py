"""Every change to a run: made under its lock, gathered in memory, then saved."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, assert_never

from outlast.engine.database import Session
from outlast.engine.rows import DECIDE, TIMER, Run, StoredEvent, Task
from outlast.engine.sql import SQL, to_json
from outlast.engine.waking import Wake
from outlast.engine.workflow import FORMAT_VERSION, Command, End, Event, Json, OpenWait, Record, StartActivity, Workflow


class NoSuchRun(LookupError):
    pass


class LockedRun:
    def __init__(self, session: Session, run_id: str) -> None:
        row = session.one(SQL["lock_run"], run_id=run_id)
        if row is None:
            raise NoSuchRun(run_id)
        self.session = session
        self.now: datetime = row["now"]
        self.run = Run.of(row)
        self.events: list[StoredEvent] = []
        self.tasks: list[Task] = []
        self._changed = False

    def append(self, type: str, data: Json, payload: bytes | None = None) -> int:
        run = self.run
        run.sequence += 1
        event = StoredEvent(run.sequence, type, data, self.now, payload)
        run.digest = event.chain(run.digest)
        self.events.append(event)
        self._changed = True
        return event.sequence

    def decide(self, workflows: Mapping[str, Workflow[Any]]) -> None:
        """Fold the events that are new to the run's state, and carry out what the workflow commands."""
        run = self.run
        events: list[Event] = []
        if run.decided < run.sequence - len(self.events):
            rows = self.session.all(SQL["take_undecided_events"], run_id=run.id, decided=run.decided)
            events = [Event(**row) for row in rows]
        events += self.events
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
        self._changed = True

    def close_wait(self, signal: str, type: str, data: Json, payload: bytes | None = None) -> None:
        sequence = self.append(type, {"signal": signal, **data}, payload)
        self.session.all(SQL["close_wait"], run_id=self.run.id, signal=signal, closed_by=sequence)
        self.run.status = "running"

    def end(self, end: End) -> None:
        run = self.run
        sequence = self.append("run_ended", {"status": end.status, "stop": end.stop})
        run.status, run.stop, run.result = end.status, end.stop, end.result
        run.ended_at, run.stalled_at = self.now, None
        self.tasks.clear()
        # A worker that still holds one of these tasks finds it gone, and so cannot commit.
        self.session.all(SQL["drop_tasks_and_waits"], run_id=run.id, closed_by=sequence)

    def save(self) -> list[Wake]:
        """Write the changes, and return the wake-ups to send once they have committed."""
        run = self.run
        if not self._changed:
            return []
        if run.decided < run.sequence and not run.ended_at:
            self._add_task(DECIDE, DECIDE)
        added = self.session.all(
            SQL["save_run"],
            run_id=run.id,
            version=FORMAT_VERSION,
            now=self.now,
            run=to_json(
                {
                    "status": run.status,
                    "stop": run.stop,
                    "result": run.result,
                    "sequence": run.sequence,
                    "decided": run.decided,
                    "ended": run.ended_at is not None,
                    "stalled": run.stalled_at is not None,
                }
            ),
            state=None if run.state is None else to_json(run.state),
            digest=run.digest,
            events=to_json([{"sequence": e.sequence, "type": e.type, "data": e.data} for e in self.events]),
            payloads=[event.payload for event in self.events],
            tasks=to_json([_task_row(task) for task in self.tasks]),
        )
        names = {row["name"] for row in added}
        unclaimed = (task for task in self.tasks if task.name in names and not task.holder)
        return [Wake(run.id, task.name, task.queue, task.due_at, self.now) for task in unclaimed]

    def _carry_out(self, command: Command) -> None:
        match command:
            case StartActivity(name, type, queue, max_attempts, input, delay):
                due_at = self.now + timedelta(seconds=delay)
                self.tasks.append(Task(self.run.id, name, type, queue, input, due_at, max_attempts))
            case OpenWait(signal, request, timeout):
                deadline = self.now + timedelta(seconds=timeout)
                self.session.all(
                    SQL["open_wait"],
                    run_id=self.run.id,
                    signal=signal,
                    tenant=self.run.tenant,
                    request=request,
                    deadline=deadline,
                )
                self._add_task(signal, TIMER, deadline)
                self.append("wait_opened", {"signal": signal, "request": request, "deadline": deadline.isoformat()})
            case Record(type, data):
                self.append(type, data)
            case End():
                self.end(command)
            case _:
                assert_never(command)

    def _add_task(self, name: str, type: str, due_at: datetime | None = None) -> None:
        self.tasks.append(Task(self.run.id, name, type, "workflow", {}, due_at or self.now, max_attempts=0))


def _task_row(task: Task) -> Json:
    lease_until = task.lease_until and task.lease_until.isoformat()
    return {**vars(task), "due_at": task.due_at.isoformat(), "lease_until": lease_until}
