"""Runs on real worker processes, which get `kill -9`, and on a real Postgres, which crashes."""

import json
import os
import random
import time
from collections import Counter
from contextlib import closing, suppress

import psutil

from outlast import ApiError, Client
from outlast.deployment import connect
from outlast.local.postgres import EmbeddedPostgres
from outlast.local.stack import running_stack
from outlast_functions import sweeper
from tests.faults import agent
from tests.faults.invariants import check_all, require
from tests.faults.killed_app import note
from tests.faults.simulator import tally

IN_FLIGHT = 8  # moto slows down as messages pile up
RUNS_PER_KILL = 20  # a new worker costs seconds of CPU
RUNS_PER_CRASH = 250
QUIET_SECONDS = 3
PATIENCE_SECONDS = 120

# A lost message is missed after 30 s or more. When nothing else is going on, the clock leaps over that wait.
LEAPING_CLOCK = b"""
CREATE TABLE outlast.leap AS SELECT interval '0' AS ahead;
CREATE OR REPLACE FUNCTION outlast.now() RETURNS timestamptz LANGUAGE sql STABLE
AS 'SELECT statement_timestamp() + ahead FROM outlast.leap'
"""
LEAP = b"""
UPDATE outlast.leap SET ahead = ahead + interval '30 seconds'
WHERE NOT EXISTS (SELECT FROM outlast.tasks WHERE lease_until > outlast.now()) RETURNING ahead
"""


def soak(folder, runs):
    """The counts, once every run has ended and been checked."""
    journal = folder / "journal"
    os.environ["SOAK_JOURNAL"] = str(journal)
    postgres = EmbeddedPostgres(folder / "postgres")
    options = {"environment": {"OUTLAST_LEASE_SECONDS": "2", "POWERTOOLS_LOG_LEVEL": "CRITICAL"}, "concurrency": 1}
    options["model_batch"] = IN_FLIGHT
    with (
        postgres.running() as url,
        running_stack("tests.faults.killed_app:harness", folder / "data", database_url=url, **options) as stack,
        Client(stack.url, stack.api_key) as client,
        closing((engine := connect(stack.settings)).database),
    ):
        engine.database.all(LEAPING_CLOCK)
        driver = Driver(stack, client, engine.database, postgres, journal)
        driver.drive(runs)
        stack.sandboxes.close()
        sweeper.handle(engine)
        return driver.counts + tally(check_all(engine, driver.entries()))


class Driver:
    def __init__(self, stack, client, database, postgres, journal):
        self.stack, self.client, self.database, self.postgres, self.journal = stack, client, database, postgres, journal
        self.note, self.rng, self.counts = note, random.Random(0), Counter()
        self.tags = {}

    def drive(self, runs):
        kill_every, crash_every = min(RUNS_PER_KILL, runs // 3 + 1), min(RUNS_PER_CRASH, runs // 2 + 1)
        ended, progressed, leapt = 0, time.monotonic(), 0
        while ended < runs:
            if len(self.tags) < min(runs, ended + IN_FLIGHT):
                self.start(f"run-{len(self.tags)}")
            self.decide()
            before, ended = ended, self.database.all(b"SELECT count(ended_at) FROM outlast.runs")[0]["count"]
            now = time.monotonic()
            if ended > before:
                progressed = now
            elif now - max(progressed, leapt) > QUIET_SECONDS and self.database.all(LEAP):
                leapt = now
                self.counts["clock leaps"] += 1
            require(now - progressed < PATIENCE_SECONDS, "runs have stopped ending", ended)
            if self.counts["kills"] <= ended // kill_every:
                self.kill()
            if self.counts["Postgres crashes"] < ended // crash_every and ended < runs:
                self.postgres.crash()
                self.postgres.start()
                self.counts["Postgres crashes"] += 1
            time.sleep(0.03)

    def entries(self):
        return [json.loads(line) for line in self.journal.read_bytes().split(b"\n")[:-1]]

    def start(self, tag):
        timeout = self.rng.choice((1, 3600, 3600, 3600))
        run = self.client.start(**agent.plan(self.rng, tag), approval_timeout=timeout)
        self.tags[run.run_id] = tag
        self.note({"what": "started", "tag": tag, "run_id": run.run_id})

    def decide(self):
        for wait in self.database.all(b"SELECT run_id, signal FROM outlast.waits WHERE closed_by IS NULL"):
            run_id, signal, tag = wait["run_id"], wait["signal"], self.tags[wait["run_id"]]
            if self.rng.random() < 0.05:
                status = self.client.cancel(run_id).status
                self.note({"what": "cancelled", "tag": tag, "run_id": run_id, "status": status})
            decision = agent.decision(self.rng)
            entry = {"tag": tag, "signal": signal, "decision": decision}
            self.note(entry | {"what": "offered"})
            try:
                self.client._signal(run_id, signal, decision)
                self.note(entry | {"what": "accepted"})
            except ApiError as error:
                require(error.status == 409, error)

    def kill(self):
        """The worker that was last at work. Its successor chains if it did not, and the reverse."""
        size = self.journal.stat().st_size
        for _ in range(50):  # aim at a step: its work, its commit or its send
            time.sleep(0.004)
            if self.journal.stat().st_size > size:
                break
        else:
            return
        time.sleep(self.rng.choice((0, self.rng.uniform(0, 0.05))))
        pid = self.entries()[-1]["pid"]
        for worker in psutil.Process().children():
            if worker.pid == pid:
                self.counts["kills"] += 1
                self.stack.sandboxes.environment["OUTLAST_CHAIN"] = str(self.counts["kills"] % 2)
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
