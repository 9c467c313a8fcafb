"""Outlast's real handlers in one process, with the queue in memory."""

import gc
import json
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from queue import SimpleQueue

from benchmarks.workload import NO_LIMITS, double, make_agent
from outlast import Harness, step
from outlast.activities import AgentActivities
from outlast.api.resolver import Services
from outlast.engine.database import Database
from outlast.engine.worker import Worker
from outlast.harness import manifest_of
from outlast.local.lambda_events import Context, http_event, sqs_event
from outlast.local.memory import MemoryCloud
from outlast_functions import activity, api, migrate, sweeper, workflow

KEY = "bench"


async def many_steps(count: int) -> str:
    for number in range(count):
        await step("double", double, number)
    return "done"


class Outlast:
    chain, clock, batch, billed = True, None, 1, 0

    def __init__(self, url):
        self.url, self.harness, self.messages, self.threads = url, Harness(), 0, None
        self.harness.add(make_agent(), max_steps=10_000, max_request_bytes=64 << 20, usage_limits=NO_LIMITS)
        self.harness.workflow(many_steps)
        self.cloud = MemoryCloud(lambda: self.clock.now if self.clock else datetime.now(UTC))
        self.engine, ours, theirs = (self.cloud.engine(Database(lambda: url)) for _ in range(3))
        self.services = Services(theirs)
        self.worker = Worker(ours, AgentActivities(ours, self.harness, None), lease_seconds=30, chain=self.chain)
        gc.freeze()  # as the activity function does

    def set_up(self, agent=None, harness=None, **profile):
        if agent:
            self.harness = harness or Harness()
            self.harness.add(agent, **profile)
            self.worker.activities = AgentActivities(self.worker.engine, self.harness, None)
        migrate.handle(self.engine.database, manifest_of(self.harness), KEY)

    def run(self, turns, runs=1):
        started = [self.request("POST", "/v1/runs", {"kind": "bench", "input": str(turns)}) for _ in range(runs)]
        self.drain()
        return [self.request("GET", f"/v1/runs/{run['run_id']}")["output"] for run in started]

    def steps(self, count):
        run = self.request("POST", "/v1/runs", {"kind": "many_steps", "input": count})
        self.drain()
        return [self.request("GET", f"/v1/runs/{run['run_id']}")["output"]]

    def resume(self):
        """The lost worker's lease is taken to have ended."""
        [task] = self.engine.database.all(
            b"UPDATE outlast.tasks SET lease_until = now(), sweep_at = now() RETURNING run_id"
        )
        sweeper.handle(self.engine)
        self.drain()
        return self.request("GET", f"/v1/runs/{task['run_id']}")["output"]

    def request(self, method, path, body=None):
        path, _, query = path.partition("?")
        event = http_event(method, path, query, {"authorization": f"Bearer {KEY}"}, json.dumps(body).encode())
        reply = api.handle(self.services, event, Context())
        assert reply["statusCode"] < 300, reply
        return json.loads(reply["body"])

    def add_workers(self, count):
        """From now on, activities run side by side, as they do on Lambda."""
        self.threads, self.idle = ThreadPoolExecutor(count), SimpleQueue()
        for engine in (self.cloud.engine(Database(lambda: self.url)) for _ in range(count)):
            self.idle.put(Worker(engine, AgentActivities(engine, self.harness, None), lease_seconds=30, chain=False))

    def drain(self):
        busy = set()
        while (message := self.cloud.receive()) or busy:
            if not message:
                busy = wait(busy, return_when=FIRST_COMPLETED).not_done
                continue
            self.messages += 1
            if message.queue == "workflow":
                workflow.handle(self.engine, sqs_event([message.body]))
            elif self.threads:
                busy.add(self.threads.submit(self._on_an_idle_worker, message))
            else:
                event = sqs_event(each.body for each in self.cloud.batch_of(message, self.batch))
                began = time.perf_counter()
                activity.handle(self.worker, event, Context())
                self.billed += time.perf_counter() - began

    def _on_an_idle_worker(self, message):
        activity.handle(worker := self.idle.get(), sqs_event([message.body]), Context())
        self.idle.put(worker)


class Unchained(Outlast):
    chain = False
