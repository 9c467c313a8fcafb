"""`make soak`'s races: the real handlers on twelve threads and one Postgres, with users who aim at the work in hand.

Nothing is lost or killed here, and the clock moves only between rounds. So no error is excused, no call may run twice,
and no task may need the sweeper.

A stop covers the runs that existed when it was sent, and all below them. A call breaks it if the stop's reply came
before the call's last check can have begun: its claim, or for a write the check before its body. The ticks err on the
call's side, so one that was checked while the stop was under way may run. It must then be recorded.
"""

import argparse
import itertools
import json
import logging
import math
import random
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from logging.handlers import BufferingHandler

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, Rules, current_call
from outlast.activities import AgentActivities
from outlast.api.resolver import Services
from outlast.engine.worker import Worker
from outlast.local.in_process import Deployment
from outlast.local.lambda_events import Context, http_event, sqs_event
from outlast.local.memory import MemoryCloud
from outlast.local.postgres import temporary_postgres
from outlast.logs import logger
from outlast_functions import activity, api, sweeper, workflow
from tests.faults import invariants
from tests.faults.invariants import require
from tests.faults.soak import report
from tests.scripted import call

WORKERS, USERS, TREES_A_ROUND = 8, 4, 8
LEASE_SECONDS = 0.3  # so that renewals race too; none ends, since the clock stands still
PATIENCE_SECONDS = 120
TENANTS = ("acme", "bolt")
PEERS = {"lead": ["hand", "pal"], "hand": ["foot"], "foot": []}
# A model's next reply is any of its kind's. A name that is no tool's is a peer's.
REPLIES = {
    "lead": [[], [], ["hand", "hand"], ["hand", "hand"], ["pal"], ["write"], ["read", "write"]],
    "hand": [[], [], ["foot"], ["read", "read"], ["read", "read", "write"], ["read", "gated"]],
    "foot": [[], [], ["read", "read"], ["read", "write"], ["gated"]],
}
TOOLS = {"read": "read_only", "write": "write", "gated": "external"}
# The refusals that a request may get for losing a race.
TOO_LATE = {"run_ended", "wait_closed", "already_decided", "tenant_being_erased"}
TOO_LATE |= {f"{erased}_not_found" for erased in ("run", "agent", "signal", "message")}
NEVER = {
    "a task was left": "TABLE outlast.tasks",
    "a wait was left open": "SELECT * FROM outlast.waits WHERE closed_by IS NULL",
    "a run did not end": "SELECT id, state FROM outlast.runs WHERE workflow = 'loop' AND ended_at IS NULL",
    "a run failed": "SELECT id, failure FROM outlast.runs WHERE status = 'failed'",
    "a steer went unanswered": "SELECT id FROM outlast.runs WHERE status = 'completed' AND state->>'steers' <> '0'",
    "an agent is not at rest": "SELECT * FROM outlast.agents WHERE status <> 'idle'",
    "a message did not run": "SELECT run_id, id FROM outlast.inbox WHERE payload IS NOT NULL",
}
CHECKS = AT_A_CLAIM, ALONG_A_CHAIN, BEFORE_A_BODY = [
    f"steps stopped {where}" for where in ("at a claim", "along a chain", "before a tool's body")
]

tick = itertools.count().__next__  # one order for all threads
CALL = ContextVar("call")


@dataclass
class Call:
    run_id: str
    unchecked: int  # a tick before its last check
    ran: int | None = None


@dataclass
class Request:
    """A stop, or a resume."""

    what: str
    tenant: str
    covers: list[str]
    sent: int
    answered: int


def is_below(run_id, tops):
    return any(f"{run_id}:".startswith(f"{top}:") for top in tops)


def some_text():
    return secrets.token_urlsafe(70_000 if random.random() < 0.1 else 8)  # the larger goes to the bucket


def build(race):
    async def respond(kind, messages, info):
        race.meddle(CALL.get().run_id, 0.15)
        parts = [
            call(name, nonce=secrets.token_hex(4)) if name in TOOLS else call("delegate", agent=name, task="work")
            for name in random.choice(REPLIES[kind][1 if len(messages) > 1 else 2 :] + [[]] * (len(messages) // 3))
        ]
        return ModelResponse(parts or [TextPart(some_text())], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def before_the_check(context, *, tool_def, args, **_):
        if tool_def.name in ("write", "gated"):
            race.meddle(CALL.get().run_id, 0.6)
            CALL.get().unchecked = tick()
        return args

    async def tool(nonce: str):
        this, key = CALL.get(), current_call().key
        this.ran = tick()
        require(race.calls.setdefault(key, this) is this, "a call ran twice", this)
        race.meddle(this.run_id, 0.1)
        return f"{key} {some_text()}"

    harness = Harness(tool_output_limit=0)
    for kind, peers in PEERS.items():
        model = FunctionModel(partial(respond, kind), model_name=kind)
        agent = Agent(model, name=kind, capabilities=[Hooks(before_tool_validate=before_the_check)])
        for name, effect in TOOLS.items():
            agent.tool_plain(tool, name=name, metadata={"effect": effect})
        harness.add(agent, mesh="all", mandate={"peers": peers}, parallel_children=2, policy=Rules(external="ask"))
    harness.peer("pal", "foot/pal", reply_timeout=3600)
    return harness


class Activities(AgentActivities):
    def __init__(self, race, engine):
        super().__init__(engine, race._harness, None)
        self.race = race
        self.unclaimed = 0  # a tick before the next claim, be it a message's or one that commits with a result

    def perform(self, claim, revoked):
        if claim.task.type == "notify":
            self.race.twins("decision", self.race.decide, claim.run.id, claim.task.input["signal"])
        CALL.set(Call(claim.run.id, self.unclaimed))
        outcomes = super().perform(claim, revoked)
        self.race.tally += [BEFORE_A_BODY] * any("Not run: the run was stopped" in str(o.payload) for o in outcomes)
        self.unclaimed = tick()
        return outcomes


class CountingWorker(Worker):
    def _perform(self, claim, *rest):
        self.activities.race.tally += [ALONG_A_CHAIN if claim.events else AT_A_CLAIM] * bool(claim.stop)
        return super()._perform(claim, *rest)


class Cloud(MemoryCloud):
    def __init__(self, race):
        super().__init__(lambda: race.now)
        self.race, self.lock, self.ready, self.late = race, threading.Lock(), [], []

    def hold(self, message, until):
        run_id, task = (json.loads(message.body)[name] for name in ("run_id", "task"))
        if until > self.race.now:
            with self.lock:
                super().hold(message, until)
        elif task.startswith("mail:") and not task.startswith(f"mail:{run_id}:") and random.random() < 0.7:
            self.late.append(message)  # mail from above, which would hide a stop that only the mail enforces
        else:
            self.release(message)

    def release(self, message):
        with self.lock:
            self.ready.insert(random.randint(0, len(self.ready)), message)
        self.race.submit(self.race.workers, lambda: self.race.deliver(self.ready.pop()))

    def put(self, key, data):
        with self.lock:
            super().put(key, data)

    def delete_all(self, folder, but=None):
        with self.lock:
            return super().delete_all(folder, but)


class Sandbox(threading.local):
    """Each thread has a connection and caches of its own, as a Lambda has."""

    def __init__(self, race):
        self.engine = race._new_engine()
        self.services, self.activities = Services(self.engine), Activities(race, self.engine)
        race.databases.append(race.exit.enter_context(closing(self.engine.database)))
        race.exit.callback(self.activities.close)


class Race(Deployment):
    def __init__(self, url):
        super().__init__(build(self), url)
        self.exit, self.databases, self.pending, self.tally = ExitStack(), [], [], []
        self.workers, self.users = ThreadPoolExecutor(WORKERS), ThreadPoolExecutor(USERS)
        self.here, self.errors = Sandbox(self), BufferingHandler(math.inf)
        self.errors.setLevel(logging.ERROR)
        logger.addHandler(self.errors)

    def _new_cloud(self):
        return Cloud(self)

    def close(self):
        for pool in (self.workers, self.users):
            pool.shutdown(cancel_futures=True)
        logger.removeHandler(self.errors)
        self.exit.close()
        super().close()

    def run(self, until):
        """Rounds until `until(counts)`. Returns the counts, once all has been checked."""
        self.ask("PATCH /v1/limits", {"retention_days": 1})
        while not until(Counter(self.tally)):
            self.round()
            self.next_day()  # so retention has this round's runs to delete during the next
        for _ in range(2):  # a deleted run's folder is swept twice
            sweeper.handle(self.here.engine)
            self.next_day()
        self.check_the_end()
        return Counter(self.tally)

    def round(self):
        self.calls, self.requests, self.pairs, self.meddling = {}, [], [], True
        self.tally.append("rounds")
        for number in range(TREES_A_ROUND):
            self.begin(number, random.choice(TENANTS))
        self.settle()
        self.meddling = False
        for tenant in TENANTS:  # only where it is owed, or it would hide a resume that had not worked
            paused = [each.answered for each in self.sent("pause", tenant)]
            if paused and not any(each.sent > max(paused) for each in self.sent("resume", tenant)):
                self.resume(None, tenant)
        self.settle()
        self.check_the_round()

    def next_day(self):
        self._clock.set(self.now + timedelta(days=1, seconds=1))
        self._cloud.late += iter(self._cloud.receive, None)  # timers

    # Threads

    def submit(self, pool, work, *arguments):
        self.pending.append(future := pool.submit(work, *arguments))
        return future

    def settle(self):
        cloud = self._cloud
        while self.pending or cloud.late:  # work submits what follows from it before it ends
            if not self.pending:
                late, cloud.late = cloud.late, []
                for message in late:
                    cloud.release(message)
            self.pending.pop().result(PATIENCE_SECONDS)
        self.check_that_nothing_deadlocked()
        require(not self.errors.buffer, "a handler raised", self.logged())

    def logged(self):
        return [[vars(each).get(name) for name in ("msg", "run_id", "error", "frames")] for each in self.errors.buffer]

    def deliver(self, message):
        here, event, run_id = self.here, sqs_event([message.body]), json.loads(message.body)["run_id"]
        self.tally.append("messages")
        self.meddle(run_id, 0.25 if message.queue == "tool" else 0.04)
        if message.queue == "workflow":
            workflow.handle(here.engine, event)
        else:
            chain = random.random() < 0.5
            worker = CountingWorker(here.engine, here.activities, lease_seconds=LEASE_SECONDS, chain=chain)
            here.activities.unclaimed = tick()
            activity.handle(worker, event, Context())

    def rows(self, query, **params):
        return self.here.engine.database.all(query.encode(), **params)

    def ids(self, where, **params):
        return [row["id"] for row in self.rows(f"SELECT id FROM outlast.runs WHERE {where}", **params)]

    # Users

    def ask(self, route, body=None, **headers):
        method, (path, _, query) = route.split()[0], route.split()[1].partition("?")
        headers["authorization"] = f"Bearer {self.api_key}"
        event = http_event(method, path, query, headers, json.dumps(body or {}).encode())
        reply = api.handle(self.here.services, event, Context())
        self.tally.append("requests")
        answer, refused = json.loads(reply["body"]), reply["statusCode"] >= 300
        require(not refused or answer["code"] in TOO_LATE, route, answer, self.logged())
        return None if refused else answer

    def twins(self, what, act, *arguments):
        self.pairs.append((what, [self.submit(self.users, act, *arguments) for _ in range(2)]))

    def begin(self, number, tenant):
        body = {"input": some_text(), "tenant": tenant}
        if number % 2:
            self.submit(self.users, self.send, f"{random.choice(('lead', 'hand'))}/{number % 4}", body)
        else:  # it follows a run of an earlier round, unless retention gets there first
            body |= {"kind": "lead", "thread_id": f"thread-{number}"}
            self.twins("start", self.start, body, secrets.token_hex(8))

    def start(self, body, key):
        run = self.ask("POST /v1/runs", body, **{"idempotency-key": key})
        return run and run["run_id"]

    def send(self, address, body):
        return self.ask(f"POST /v1/agents/{address}/messages", body)

    def decide(self, run_id, signal):
        body = {"decision": random.choice(("approve", "approve", "reject"))}
        decided = self.ask(f"POST /v1/runs/{run_id}/signals/{signal}", body)
        return decided and decided["decision"]

    def meddle(self, run_id, chance):
        """A user or two act on this run's tree, either beside its next step or just before it."""
        if self.meddling and random.random() < chance:
            acts = [self.submit(self.users, self.act, run_id) for _ in range(random.choice((1, 1, 2)))]
            wait(acts if random.random() < 0.6 else [])

    def act(self, run_id):
        owner = "SELECT r.tenant, a.kind || '/' || name AS agent FROM outlast.runs r"
        owner += " LEFT JOIN outlast.agents a ON run_id = id WHERE id = split_part(%(id)s, ':', 1)"
        for found in self.rows(owner, id=run_id):
            acts = {self.cancel: 5, self.erase: 2, self.steer: 3, self.sweep: 3, self.resume: 2, self.erase_tenant: 0.3}
            acts |= {self.interrupt: 5, self.pause: 3} if found["agent"] else {}
            random.choices([*acts], [*acts.values()])[0](run_id, **found)

    def stop(self, what, tenant, covers, request):
        sent = tick()
        if request():
            self.requests.append(Request(what, tenant, covers, sent, tick()))
            self.tally.append(f"acknowledged: {what}")

    def cancel(self, run_id, tenant, agent):
        top = run_id.rsplit(":", random.choice((0, 1, 1, 2)))[0]
        self.stop("cancel", tenant, [top], partial(self.ask, f"POST /v1/runs/{top}/cancel"))

    def interrupt(self, run_id, tenant, agent):
        ops = self.ids("parent = split_part(%(id)s, ':', 1)", id=run_id)
        body = {"input": "stop", "urgency": "interrupt", "tenant": tenant}

        def send():  # the address is another agent's once this one is erased, which may not have been answered yet
            return self.send(agent, body) and self.ids("id = split_part(%(id)s, ':', 1)", id=run_id)

        self.stop("interrupt", tenant, ops, send)

    def pause(self, run_id, tenant, agent):
        agents = self.ids("tenant = %(tenant)s AND workflow = 'agent'", tenant=tenant)
        self.stop("pause", tenant, agents, partial(self.ask, f"POST /v1/meshes/all/pause?{tenant=!s}"))

    def resume(self, run_id, tenant, agent=None):
        self.stop("resume", tenant, [], partial(self.ask, f"POST /v1/meshes/all/resume?{tenant=!s}"))

    def erase(self, run_id, tenant, agent):
        owner = run_id.partition(":")[0]
        path = f"agents/{agent}?{tenant=!s}" if agent else f"runs/{owner}?copies=true"
        self.stop("erase", tenant, [owner], partial(self.ask, f"DELETE /v1/{path}"))

    def erase_tenant(self, run_id, tenant, agent):
        runs = self.ids("tenant = %(tenant)s", tenant=tenant)
        self.stop("erase tenant", tenant, runs, partial(self.ask, f"DELETE /v1/tenants/{tenant}"))

    def steer(self, run_id, tenant, agent):
        body = {"input": some_text()}
        if agent and random.random() < 0.5:
            taken = self.send(agent, body | {"urgency": "steer", "id": secrets.token_hex(8), "tenant": tenant})
        else:
            taken = self.ask(f"POST /v1/runs/{run_id}/steer", body)
        self.tally += ["acknowledged: steer"] * bool(taken)

    def sweep(self, run_id, tenant, agent):
        old = self.ids("NOT retained AND ended_at < outlast.now() - interval '1 day'")
        sweeper.handle(self.here.engine)
        self.tally += ["sweeps with old runs to delete"] * bool(old)

    # Checks

    def sent(self, what, tenant):
        return [each for each in self.requests if (each.what, each.tenant) == (what, tenant)]

    def check_the_round(self):
        for key, this in self.calls.items():
            self.tally.append("tool calls")
            self.check_that_no_stop_was_in_force(this)
            self.check_that_it_is_recorded(key, this)
        for what, pair in self.pairs:
            self.tally.append(f"pairs of {what}s")
            won = [*{each.result() for each in pair} - {None}]
            if what == "start":  # an erasure frees the key
                won = self.ids("id = ANY (%(ids)s)", ids=won)
            require(len(won) < 2, f"two {what}s won", won)
        self.check_that_none(NEVER)

    def check_that_no_stop_was_in_force(self, this):
        for stop in self.requests:
            resumes = self.sent("resume", stop.tenant) if stop.what == "pause" else []
            may_be_lifted = any(stop.sent < each.answered and each.sent < this.ran for each in resumes)
            if is_below(this.run_id, stop.covers) and not may_be_lifted:
                require(this.unchecked < stop.answered, "a tool started after a stop", stop, this)

    def check_that_it_is_recorded(self, key, this):
        query = "SELECT type, data, payload FROM outlast.events WHERE run_id = %(id)s ORDER BY sequence"
        if not (events := self.rows(query, id=this.run_id)):
            return  # it was erased
        types, decode = [event["type"] for event in events], partial(self.here.engine.codec.decode, this.run_id)
        results = [i for i, type in enumerate(types) if type == "tool_completed"]
        found = [i for i in results if key in str(decode(events[i]["payload"])["parts"][0]["content"])]
        require(len(found) == 1, "a call that ran is not recorded once", this, types)
        is_late = "run_ended" in types[: found[0]]
        require(events[found[0]]["data"].get("late", False) == is_late, "late", this, types)
        self.tally += ["tool calls recorded late"] * is_late

    def check_that_none(self, queries):
        for problem, query in queries.items():
            require(not (rows := self.rows(query)), problem, rows)

    def check_the_end(self):
        self.settle()
        self.check_that_none(NEVER | invariants.NEVER)
        runs = {*self.ids("true")}
        # What a request brought is in a folder `o…` inside its run's.
        places = {key.rpartition("/")[0].replace("/", ":").partition(":o")[0] for key in self._cloud.blobs}
        require(places <= runs, "an object outlived its run", places - runs)

    def check_that_nothing_deadlocked(self):
        for database in self.databases:  # a connection hands in its statistics only now and then
            database.all(b"SELECT pg_stat_force_next_flush()")
        if self.rows("SELECT FROM pg_stat_database WHERE datname = current_database() AND deadlocks > 0"):
            [row] = self.rows("SELECT pg_read_file('server.log', true) AS log")
            raise invariants.Violation(f"a deadlock{(row['log'] or '').partition('deadlock detected')[2][:4000]}")


def race(url, until):
    with closing(Race(url)) as racing:
        return racing.run(until)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, required=True)
    if seconds := parser.parse_args().seconds:
        with temporary_postgres() as url:
            end = time.monotonic() + seconds
            report(f"Races on {WORKERS + USERS} threads", lambda: race(url, lambda counts: time.monotonic() > end))
        print("Every invariant held.")


if __name__ == "__main__":
    main()
