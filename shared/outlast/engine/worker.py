"""Activity tasks: claim one under a lease, perform it, and record its events unless fenced."""

import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Protocol, TypeVar

import psycopg

from outlast.engine import checkpoints
from outlast.engine.change import Change, LockedChange, NoSuchRun, Refused
from outlast.engine.core import Engine
from outlast.engine.database import Row
from outlast.engine.keyring import Erased
from outlast.engine.lease import Renewer, revoke
from outlast.engine.rows import Run, StoredEvent, Task
from outlast.engine.sql import SQL, to_json
from outlast.engine.waking import Wake
from outlast.engine.workflow import FORMAT_VERSION, Hook, Json, NewerFormat
from outlast.logs import log_error, logger

T = TypeVar("T")

CHAINING_MARGIN_SECONDS = 30
# Finished work is worth waiting for: these pauses outlast a database failover.
COMMIT_PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 15)


@dataclass(frozen=True)
class Claim:
    run: Run
    task: Task
    events: Sequence[StoredEvent] = ()  # those that committed with the claim
    stop: str | None = None  # `cancelled`, `interrupted` or `paused`: one that is in force above the run
    invocation: "Invocation | None" = None  # while it is being performed


@dataclass(frozen=True)
class Outcome:
    """An event to record. The payload goes through the codec."""

    type: str
    data: Json
    payload: Json | None = None
    hooks: list[Hook] = field(default_factory=list)
    lasting: bool = False  # it has happened, so it is recorded even if the run has ended meanwhile


@dataclass(frozen=True)
class Invocation:
    seconds_left: Callable[[], float]
    # Records events without finishing the task. It gives the run as it then stands, or None if the task is not ours.
    checkpoint: Callable[[Run, Task, Sequence[Outcome]], Run | None]
    may_chain: bool = False
    is_shared: bool = False  # with other runs' steps


class Activities(Protocol):
    def perform(self, claim: Claim, revoked: Future[None]) -> Sequence[Outcome]:
        """Do the work. An exception loses the attempt, as a crash does."""

    def may_share(self) -> tuple[str, Sequence[str]]:
        """The type of task that may share a process with others, and the kinds of run."""

    def ping(self) -> Future[None]:
        """It is set at once, unless work is blocking the rest."""

    def end_chain(self) -> None:
        """Let go of what was kept for a next step."""

    def timeout(self, type: str) -> float:
        """The longest that an activity of this type may take, in seconds."""

    @property
    def must_retire(self) -> bool:
        """Whether work that could not be stopped is still running in this process."""


class Worker:
    def __init__(
        self,
        engine: Engine,
        activities: Activities,
        *,
        lease_seconds: float,
        chain: bool,
        pause: Callable[[float], None] = time.sleep,
    ) -> None:
        self.engine = engine
        self.activities = activities
        self._lease = timedelta(seconds=lease_seconds)
        self._chain = chain
        self._pause = pause

    def run_task(self, run_id: str, name: str, seconds_left: Callable[[], float]) -> None:
        if claim := self._claim(run_id, name, secrets.token_hex(8)):
            invocation = Invocation(seconds_left, self._checkpoint, self._chain)
            with Renewer(self.engine.database, self._lease) as renewer, suppress(Erased):
                try:
                    while claim:
                        claim = self._perform(claim, renewer.hold(claim.task), invocation)
                finally:
                    self.activities.end_chain()

    def run_shared(self, run_id: str, name: str, seconds_left: Callable[[], float], give_up: Future[None]) -> None:
        """Only a first attempt, which is not counted if it is lost. Any other goes to the queue that has no batches."""
        database, (type, kinds) = self.engine.database, self.activities.may_share()
        task = {"run_id": run_id, "name": name, "holder": secrets.token_hex(8)}
        claiming = {"lease": self._lease, "version": FORMAT_VERSION, "type": type, "kinds": [*kinds]}
        if row := database.one(SQL["claim_shared_task"], **task, **claiming):
            with Renewer(database, self._lease) as renewer, suppress(Erased):
                revoked = renewer.hold((claim := _as_claim(row)).task)
                give_up.add_done_callback(lambda _: revoke(revoked))
                self._perform(claim, revoked, Invocation(seconds_left, self._checkpoint, is_shared=True))
            if not give_up.done():
                return
        self.engine.waker.wake(Wake(**row) for row in database.all(SQL["set_task_apart"], **task))

    def close(self) -> None:
        self.engine.database.close()

    def _claim(self, run_id: str, name: str, holder: str) -> Claim | None:
        database = self.engine.database
        row = database.one(
            SQL["claim_task"], run_id=run_id, name=name, holder=holder, lease=self._lease, version=FORMAT_VERSION
        )
        if row and row["attempt"] > 1:  # the attempt before may have made a checkpoint while the claim waited for it
            row = database.one(SQL["chained_task"], run_id=run_id, holder=holder)
        if row:
            return _as_claim(row)
        self.engine.waker.wake(Wake(**row) for row in database.all(SQL["early_task"], run_id=run_id, name=name))
        return None

    def _perform(self, claim: Claim, revoked: Future[None], invocation: Invocation) -> Claim | None:
        task = claim.task
        if claim.stop == "cancelled":  # the mail that says so, or the erasure, has yet to come
            with suppress(NoSuchRun):
                self.engine.change(task.run_id, lambda locked: locked.cancel("parent"))
            return None
        if task.attempt > task.max_attempts:
            outcomes: Sequence[Outcome] = [Outcome("task_abandoned", {"task": task.type, **task.input})]
        else:
            try:
                outcomes = self.activities.perform(replace(claim, invocation=invocation), revoked)
            except NewerFormat:  # of another run; the task comes again when its lease ends
                self.engine.database.all(SQL["spare_attempt"], run_id=task.run_id, name=task.name)
                return None
        if revoked.done():
            return self._with_retries(task, lambda: self._keep_what_lasts(task, outcomes))
        return self._with_retries(task, lambda: self._record(claim, outcomes, invocation))

    def _checkpoint(self, run: Run, task: Task, outcomes: Sequence[Outcome]) -> Run | None:
        def save() -> Run | None:
            encode = partial(self.engine.codec.encode, run.id)
            events = [(o.type, o.data, None if o.payload is None else encode(o.payload)) for o in outcomes]
            with suppress(Refused, NoSuchRun):
                return checkpoints.save(self.engine, run, task, events)
            return None

        return self._with_retries(task, save)

    def _keep_what_lasts(self, task: Task, outcomes: Sequence[Outcome]) -> None:
        for hook in (hook for outcome in outcomes for hook in outcome.hooks if hook.lasting):
            self.engine.database.all(SQL["call_hook"], function=hook.function, argument=to_json(hook.argument))
        late = [(o, self.engine.codec.encode(task.run_id, o.payload)) for o in outcomes if o.lasting]

        def append(locked: LockedChange) -> None:
            if locked.session.one(SQL["take_cut_off"], run_id=task.run_id, name=task.name, attempt=task.attempt):
                for outcome, payload in late:
                    locked.append(outcome.type, outcome.data | {"late": True}, payload)

        if late:
            with suppress(NoSuchRun):
                self.engine.change(task.run_id, append)

    def _record(self, claim: Claim, outcomes: Sequence[Outcome], invocation: Invocation) -> Claim | None:
        engine, task = self.engine, claim.task
        payloads = [None if o.payload is None else engine.codec.encode(task.run_id, o.payload) for o in outcomes]
        attempt = {"attempt": task.attempt} if task.attempt > 1 else {}
        attempt |= {"spared": task.spared} if task.spared else {}

        def record(change: Change, chain: bool) -> Change:
            change.finish(task)
            for outcome, payload in zip(outcomes, payloads, strict=True):
                change.append(outcome.type, outcome.data | attempt, payload)
                change.call(outcome.hooks)
            if chain and change.run.version <= FORMAT_VERSION:
                change.decide()
                self._claim_next(change, task.holder, invocation.seconds_left())
            return change

        def commit(chain: bool) -> Change:
            with suppress(Refused):  # most often nothing has happened to the run since the claim
                engine.commit(change := record(Change(claim.run, engine.workflows), chain))
                return change
            return engine.change(task.run_id, lambda locked: record(locked, chain))

        try:
            if invocation.may_chain and not self.activities.must_retire:
                try:
                    return _claimed_by(commit(chain=True))
                except (Refused, NoSuchRun, psycopg.OperationalError):
                    raise
                except Exception as error:  # the result must not be lost to a workflow that cannot decide
                    log_error("could not chain", error, run_id=task.run_id)
            commit(chain=False)
            return None
        except (Refused, NoSuchRun):
            logger.info("the task is no longer ours", extra={"run_id": task.run_id, "task": task.name})
            self._keep_what_lasts(task, outcomes)
            # Or this very commit went through unacknowledged, and claimed the next task for us.
            row = engine.database.one(SQL["chained_task"], run_id=task.run_id, holder=task.holder)
            return _as_claim(row) if row else None

    def _claim_next(self, change: Change, holder: str, seconds_left: float) -> None:
        for task in change.tasks:
            ready = task.queue != "workflow" and not task.delay
            if ready and seconds_left > self.activities.timeout(task.type) + CHAINING_MARGIN_SECONDS:
                task.holder, task.lease = holder, self._lease.total_seconds()
                return

    def _with_retries(self, task: Task, commit: Callable[[], T]) -> T:
        for seconds in COMMIT_PAUSES:
            try:
                return commit()
            except Erased:
                raise
            except Exception as error:
                log_error("could not record a result", error, run_id=task.run_id, task=task.name)
                self._pause(seconds)
        return commit()


def _as_claim(row: Row) -> Claim:
    return Claim(Run.of(row), Task.of(row), stop=row["stop_above"])


def _claimed_by(change: Change) -> Claim | None:
    for task in change.tasks:
        if task.holder:
            claimed = Task(change.run.id, task.name, task.type, task.input, task.max_attempts, 1, task.holder)
            return Claim(change.run, claimed, change.events, change.stop_above)
    return None
