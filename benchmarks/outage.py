"""Runs and named agents meet a provider's outage, on the test clock. No real time is measured."""

import os
import sys
from collections import Counter, defaultdict
from datetime import timedelta

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel

from outlast import Harness
from outlast.local.clock import StoppedClock
from outlast.loop import transcript, turn
from outlast_functions import sweeper

RUNS = int(os.environ.get("OUTAGE_RUNS", "1000"))
AGENTS, MESSAGES = RUNS // 10, 3
LENGTH, MINUTE = timedelta(hours=6), timedelta(minutes=1)
STORED = "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables WHERE relname <> 'test_clock'"
ROWS = "SELECT (SELECT count(*) FROM outlast.events) + (SELECT count(*) FROM outlast.ledger)"
SPENT = "SELECT ARRAY[count(*), sum(cost), sum(input_tokens + output_tokens)] FROM outlast.ledger"


class Provider:
    """It answers 503 until it is back, and then repeats what it is told."""

    def __init__(self, clock):
        self.clock, self.back = clock, clock.now + LENGTH
        self.refused, self.by_second, self.answered = 0, Counter(), defaultdict(list)

    async def respond(self, messages, info):
        if self.clock.now < self.back:
            self.refused += 1
            if self.refused % 2000 == 0:
                print(f"{self.back - self.clock.now} of the outage is left", file=sys.stderr)
            raise ModelHTTPError(503, "bench")
        said = messages[-1].parts[-1].content
        self.by_second[(self.clock.now - self.back) // timedelta(seconds=1)] += 1
        self.answered[said.split()[0]].append(said)
        return ModelResponse([TextPart(said)], usage=RequestUsage(input_tokens=100, output_tokens=10))


def outage(system, sql):
    # These only make it quicker.
    turn.log_error = lambda *_, **__: None
    transcript.WARM_RUNS = 2 * RUNS
    sql(f"ALTER DATABASE {sql('SELECT current_database()')} SET synchronous_commit = off")

    system.set_up()
    clock = system.clock = StoppedClock(system.engine.database)
    provider = Provider(clock)
    harness = Harness(prices={"function:bench": {"input": 3, "output": 15}})
    system.set_up(Agent(FunctionModel(provider.respond, model_name="bench"), name="bench"), harness)

    def run_until(end):
        while clock.now < end:
            minute = clock.now + MINUTE
            while clock.now < minute:
                system.drain()
                clock.set(min(system.cloud.next_due or minute, minute))
            sweeper.handle(system.engine)

    runs = {f"run{n}": [f"run{n}"] for n in range(RUNS)}
    agents = {f"agent{n}": [f"agent{n} {m}" for m in range(MESSAGES)] for n in range(AGENTS)}
    ids = {name: system.request("POST", "/v1/runs", {"kind": "bench", "input": name})["run_id"] for name in runs}
    for name, inputs in agents.items():
        for input in inputs:
            system.request("POST", f"/v1/agents/bench/{name}/messages", {"input": input})
    sql("VACUUM ANALYZE")
    rows, stored = sql(ROWS), sql(STORED)

    run_until(provider.back)
    sql("VACUUM ANALYZE")
    rows, stored = sql(ROWS) - rows, sql(STORED) - stored
    assert sql(SPENT) == [provider.refused, 0, 0], sql(SPENT)

    run_until(provider.back + 10 * MINUTE)
    assert provider.answered == runs | agents
    assert all(system.request("GET", f"/v1/runs/{id}")["output"] == name for name, id in ids.items())
    for name, inputs in agents.items():
        messages = system.request("GET", f"/v1/agents/bench/{name}/messages")["messages"]
        assert [part["content"] for message in messages for part in message["parts"]] == sorted(inputs * 2), messages
    answers = RUNS + AGENTS * MESSAGES
    assert sql("SELECT count(*) FROM outlast.runs WHERE status = 'completed'") == answers
    assert sql(SPENT) == [provider.refused + answers, 450 * answers, 110 * answers], sql(SPENT)
    return {
        "outage_requests": provider.refused,
        "outage_rows": rows,
        "outage_mib": stored / 2**20,
        "outage_drain_s": (sql("SELECT max(ended_at) FROM outlast.runs") - provider.back).total_seconds(),
        "outage_peak_per_s": max(provider.by_second.values()),
    }
