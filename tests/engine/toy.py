"""The engine with no agent: a workflow of one activity, or of one wait."""

import threading
import time
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

from pydantic import TypeAdapter

from outlast.engine import history, runs
from outlast.engine.database import Database
from outlast.engine.decider import run_workflow_task
from outlast.engine.migrate import migrate
from outlast.engine.worker import Worker
from outlast.engine.workflow import End, OpenWait, StartActivity, Workflow
from outlast.local.clock import StoppedClock
from outlast.local.memory import MemoryCloud


def until(condition):
    """For what another thread or connection does."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        threading.Event().wait(0.02)


class Toy:
    def __init__(self, url):
        self.url, self.broken, self.engines = url, False, []
        self.cloud = MemoryCloud(lambda: self.clock.now)
        self.engine = self.new_engine()
        migrate(self.engine.database)
        self.clock = StoppedClock(self.engine.database)

    def new_engine(self):
        workflow = Workflow("toy", TypeAdapter(dict), self._decide, lambda state: False)
        engine = replace(self.cloud.engine(Database(lambda: self.url)), workflows={"toy": workflow})
        self.engines.append(engine)
        return engine

    def _decide(self, state, event):
        if self.broken:
            raise ValueError("cannot decide")
        if event.type != "run_started":
            return {}, [End("completed")]
        wait = event.data["wait"]
        return {}, [OpenWait("go", "toy", 1, wait) if wait else StartActivity("work", "work", "tool", 3)]

    def start(self, *, wait=0, decide=True):
        run = runs.start(self.engine, runs.NewRun("toy", "toy", None, {"wait": wait}, {}))
        if decide:
            self.decide(run.id)
        return run

    def decide(self, run_id, task="decide"):
        run_workflow_task(self.engine, run_id, task)

    def work(self, run_id, perform, lease_seconds=30, chain=False, **options):
        activities = SimpleNamespace(perform=perform, must_retire=False, timeout=lambda _: 1, end_chain=lambda: None)
        worker = Worker(self.new_engine(), activities, lease_seconds=lease_seconds, chain=chain, **options)
        try:
            worker.run_task(run_id, "work", lambda: 900)
        finally:
            worker.close()

    def advance(self, seconds):
        self.clock.set(self.clock.now + timedelta(seconds=seconds))

    def events(self, run):
        return history.read(self.engine, run.id, 0, 1000)

    def results(self, run):
        return [event.data for event in self.events(run) if event.type == "done"]

    def messages(self):
        """Takes those that are due."""
        return list(iter(self.cloud.receive, None))
