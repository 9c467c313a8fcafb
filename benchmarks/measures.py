"""One measure of one system, in a process and a database of its own: `python -m benchmarks.measures ...`."""

import itertools
import json
import os
import resource
import secrets
import statistics
import sys
import time
from functools import wraps

import psycopg

from benchmarks import ours, peers, workload
from benchmarks.outage import outage  # noqa: F401
from outlast import Rules
from outlast.bridge.model_step import ModelStep
from outlast.loop import call
from outlast_functions import sweeper

SYSTEMS = {
    "Outlast": ours.Outlast,
    "Outlast, unchained": ours.Unchained,
    "DBOS": peers.Dbos,
    "LangGraph": peers.LangGraph,
    "LangGraph, delta": peers.LangGraphDelta,
    "Plain Pydantic AI": peers.Plain,
    "Floor": peers.Floor,
}
STORED = "SELECT coalesce(sum(pg_total_relation_size(relid)), 0)::bigint FROM pg_stat_user_tables"
NEXT_TRANSACTION = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"


def milliseconds(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    assert not isinstance(result, list) or set(result) == {"done"}, result
    return (time.perf_counter() - start) * 1000


def turns(system, sql):
    """Time, commits and bytes. Only a transaction that writes is given an id."""
    system.set_up()
    system.run(5)
    sql("VACUUM")
    stored, transaction, messages = sql(STORED), sql(NEXT_TRANSACTION), getattr(system, "messages", 0)
    long = milliseconds(system.run, 200)
    found = {
        "commits": (sql(NEXT_TRANSACTION) - transaction) / 200,
        "messages": (getattr(system, "messages", 0) - messages) / 200,
    }
    sql("VACUUM")
    found["kib"] = (sql(STORED) - stored) / 1024
    short = [milliseconds(system.run, 50) for _ in range(3)]
    return found | {"ms_50": statistics.median(short) / 50, "ms_200": long / 200}


def concurrent(system, sql):
    system.set_up()
    system.run(5)
    return {"runs_per_s": 100_000 / milliseconds(system.run, 5, 100)}


def model_wait(system, sql):
    """GB-seconds of a 1 GB activity function for each call of a model that takes a second, with a backlog."""
    system.set_up(workload.make_waiter())
    system.run(0)
    found = {}
    for batch, runs in ((1, 3), (10, 50)):
        system.batch, system.billed = batch, 0
        assert system.run(0, runs) == ["done"] * runs
        found[f"gb_seconds_{batch}"] = system.billed / runs
    return found


def steps(system, sql):
    """A function whose async steps each return a number."""
    system.set_up()
    system.steps(10)
    short = statistics.median(milliseconds(system.steps, 1000) for _ in range(3))
    return {"ms_1000_steps": short, "ms_10000_steps": milliseconds(system.steps, 10_000)}


def die(system, sql):
    system.set_up()
    os.environ["DIE"] = "1"
    system.run(200)


def resume(system, sql):
    return {"resume_ms": milliseconds(lambda: [system.resume()])}


def watch_the_bridge():
    """Returns two lists that it fills: the seconds inside it, and the time outside it at each model step."""
    inside, marks = [0.0], []

    def timed(step):
        @wraps(step)
        async def timed_step(*arguments):
            start = time.perf_counter()
            if step is model_step:
                marks.append(start - inside[0])
            try:
                return await step(*arguments)
            finally:
                inside[0] += time.perf_counter() - start

        return timed_step

    model_step = ModelStep.run
    ModelStep.run, call.run_tool_step = timed(model_step), timed(call.run_tool_step)
    return inside, marks


def evaluation(system, sql):
    """A whole evaluation of a run of 50 turns and of 500, less the time inside the bridge."""
    inside, _ = watch_the_bridge()
    system.set_up()
    found = {}

    def evaluate(source):
        job = system.request("POST", "/v1/evaluations", {"run_id": source, "candidates": [{}]})
        system.drain()
        [report] = system.request("GET", f"/v1/runs/{job['run_id']}")["output"]["evaluations"]
        assert (report["first_divergence"], report["replayed"]) == (None, turns)

    for turns in (5, 50, 500):  # the first warms the worker
        system.run(turns)
        source, times = sql("SELECT max(id) FROM outlast.runs WHERE purpose = 'agent'"), []
        for _ in range(1 if turns > 50 else 3):
            before = inside[0]
            times.append(milliseconds(evaluate, source) - (inside[0] - before) * 1000)
        found[f"evaluate_{turns}_ms"] = statistics.median(times)
    return found


def share(system, sql, lengths=(10, 200, 2000)):
    """From one model call to the next, less the time inside the bridge: the median over a run's turns."""
    _, marks = watch_the_bridge()
    system.set_up()
    system.run(5)
    found = {}
    for length in lengths:
        gaps = []
        for _ in range(max(1, 200 // length)):
            marks.clear()
            found[f"seconds_{length}"] = milliseconds(system.run, length) / 1000
            gaps += [later - earlier for earlier, later in itertools.pairwise(marks)]
        found[f"share_{length}"] = statistics.median(gaps) * 1000
    return found | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


LOSE_WAKE_UPS = """
UPDATE outlast.tasks SET sweep_at = now() WHERE run_id IN (SELECT id FROM outlast.runs ORDER BY id LIMIT 100)
"""
# Copies of a real run that is waiting. They sort after the real ones, whose keys alone can open a page of approvals.
CLONE = """
INSERT INTO outlast.{table}
SELECT (json_populate_record(row, json_build_object('{id}', 'run_f' || md5(n::text), 'thread_id', n))).*
FROM outlast.{table} row, generate_series({start}, {stop}) n WHERE {id} = '{run}'
"""


def waiting(system, sql):
    """A sweep that finds 100 lost wake-ups, and a page of approvals, among many runs that wait."""
    system.set_up(workload.make_agent(), policy=Rules(write="ask"))
    system.run(1, 51)
    run, found, start = sql("SELECT id FROM outlast.runs"), {}, 52
    for count in (1000, 100_000):
        for table, id in (("runs", "id"), ("events", "run_id"), ("tasks", "run_id"), ("waits", "run_id")):
            sql(CLONE.format(table=table, id=id, start=start, stop=count, run=run))
        sql("VACUUM ANALYZE")
        start, sweeps = count + 1, []
        for _ in range(31):
            sql(LOSE_WAKE_UPS)
            sweeps.append(milliseconds(sweeper.handle, system.engine))
        lists = [milliseconds(system.request, "GET", "/v1/approvals") for _ in range(31)]
        found |= {f"sweep_{count}": statistics.median(sweeps), f"list_{count}": statistics.median(lists)}
    return found


CLONE_TAGGED = """
WITH copies AS (
    INSERT INTO outlast.runs SELECT (json_populate_record(row, json_build_object(
        'id', 'run_f' || md5(n::text), 'thread_id', n, 'number', number + n
    ))).* FROM outlast.runs row, generate_series({start}, {stop}) n WHERE id = '{run}' RETURNING id, number, thread_id
)
INSERT INTO outlast.tags SELECT id, tag, number FROM copies, unnest(ARRAY['order:' || thread_id, 'shop:1']) tag
"""


def finding(system, sql):
    """The oldest run, by its order's tag, among copies of it that each have an order of their own."""
    system.set_up()
    start = {"kind": "bench", "input": "1", "tags": {"order": "0", "shop": "1"}}
    run, found, first = system.request("POST", "/v1/runs", start)["run_id"], {}, 1
    system.drain()

    def find(query):
        assert [each["run_id"] for each in system.request("GET", f"/v1/runs?{query}")["runs"]] == [run]

    for count in (1000, 100_000):
        sql(CLONE_TAGGED.format(start=first, stop=count - 1, run=run))
        sql("VACUUM ANALYZE")
        first = count
        for name, query in (("tag", "tag=order:0"), ("tags", "tag=shop:1&tag=order:0")):
            found[f"{name}_{count}"] = statistics.median(milliseconds(find, query) for _ in range(101))
    return found


LEDGER_ROWS = """
INSERT INTO outlast.ledger (run_id, task, attempt, number, tenant, kind, model, status, input_tokens, output_tokens)
SELECT 'run_' || n / 10, 'model:' || n, 1, 0, 'acme', 'bench', 'bench', 'ok', 100, 10 FROM generate_series({}, {}) n
"""


def budget(system, sql):
    """A whole check and reservation under a month's and a run's cap. All the rows are this tenant's, this month."""
    system.set_up()
    for per in ("month", "run"):
        system.request("PUT", "/v1/budgets", {"tenant": "acme", "per": per, "tokens": 10**12})
    run = system.request("POST", "/v1/runs", {"kind": "bench", "input": "1", "tenant": "acme"})["run_id"]
    found, start, size = {}, 1, itertools.count(1)

    def reserve():  # more each time, so that the row that is there is never enough
        need = json.dumps({"model": "bench", "input": next(size), "output": 8192})
        assert sql(f"SELECT verdict FROM outlast.reserve('{run}', 'decide', 0, 0, '{need}')") == "granted"

    for count in (1000, 1_000_000):
        sql("ALTER TABLE outlast.ledger DISABLE TRIGGER keep_sums")  # it is slow for a million rows in one transaction
        sql(LEDGER_ROWS.format(start, count))
        sql("ALTER TABLE outlast.ledger ENABLE TRIGGER keep_sums")
        sql("VACUUM ANALYZE")
        sql("CHECKPOINT")
        start, found[f"budget_{count}"] = count + 1, statistics.median(milliseconds(reserve) for _ in range(201))
    return found


def long_life(system, sql):
    """A named agent's 250th and 1,000th messages: the median time and the mean bytes of the 50 that end there."""
    system.set_up(workload.make_talker())
    found, times = {}, []

    def converse():
        system.request("POST", "/v1/agents/bench/a/messages", {"input": secrets.token_hex(100)})
        system.drain()

    for count in (250, 1000):
        times += [milliseconds(converse) for _ in range(count - 50 - len(times))]
        sql("VACUUM ANALYZE")
        before = sql(STORED) + sum(map(len, system.cloud.blobs.values()))
        times += [milliseconds(converse) for _ in range(50)]
        stored = sql(STORED) + sum(map(len, system.cloud.blobs.values())) - before
        found |= {f"message_{count}_ms": statistics.median(times[-50:]), f"message_{count}_kib": stored / 50 / 1024}
    assert system.request("GET", "/v1/agents/bench/a")["segments"] == 1000
    return found


# Copies of a real agent that is idle, each due to tick a minute after the last.
CLONE_AGENTS = """
WITH copy AS (SELECT n, 'agent_f' || md5(n::text) AS id FROM generate_series({start}, {stop}) n), runs AS (
    INSERT INTO outlast.runs SELECT (json_populate_record(row, json_build_object(
        'id', copy.id, 'thread_id', copy.id, 'request_key', sha256(copy.id::bytea)
    ))).* FROM outlast.runs row, copy WHERE row.id = '{run}'
), tasks AS (
    INSERT INTO outlast.tasks SELECT (json_populate_record(row, json_build_object('run_id', id))).*
    FROM outlast.tasks row, copy WHERE run_id = '{run}'
)
INSERT INTO outlast.agents SELECT (json_populate_record(row, json_build_object(
    'run_id', id, 'name', n, 'next_wake_at', next_wake_at + n * interval '1 minute'
))).* FROM outlast.agents row, copy WHERE run_id = '{run}'
"""


def idle_agents(system, sql):
    """A message to a new agent, through to its answer, and a page of those that are due, among many that are idle."""
    system.set_up(workload.make_talker(), heartbeat={"every": 86_400})
    found, start, names = {}, 1, itertools.count()

    def converse():
        system.request("POST", f"/v1/agents/bench/new{next(names)}/messages", {"input": "hi"})
        system.drain()

    converse()
    run, due = sql("SELECT run_id FROM outlast.agents"), f"/v1/agents?wakes_before={int(time.time() + 100_000) * 1000}"
    for count in (1000, 100_000):
        sql(CLONE_AGENTS.format(start=start, stop=count, run=run))
        sql("VACUUM ANALYZE")
        sql("CHECKPOINT")
        start, found[f"send_{count}"] = count + 1, statistics.median(milliseconds(converse) for _ in range(31))
        found[f"due_{count}"] = statistics.median(milliseconds(system.request, "GET", due) for _ in range(31))
    return found


def fan_out(system, sql):
    """A planner with one child and with eight, whose model takes a second. Each of eight workers has a thread."""
    system.harness = workload.make_team()
    system.set_up()
    system.add_workers(8)
    found = {}
    for children in (8, 1, 8):  # the first warms the workers
        found[f"children_{children}_ms"] = milliseconds(system.run, children)
    return found


def main(measure, system, url):
    with psycopg.connect(url, autocommit=True) as connection:

        def sql(statement):
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

        print(json.dumps(globals()[measure](SYSTEMS[system](url), sql)), flush=True)
    os._exit(0)  # the peers leave threads running


if __name__ == "__main__":
    main(*sys.argv[1:])
