import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest
from pydantic_ai import Tool

from outlast import ApiError, Rules
from outlast.features.tenants import erasure
from tests.api.test_access import client_with
from tests.loop.shop import Shop
from tests.scripted import Script, call, run
from tests.spend.billing import Billed

LARGE = random.Random(0).randbytes(80_000).hex()


def rows_naming(sql, text):
    """The tables that have it."""
    tables = [name for [name] in sql("SELECT tablename FROM pg_tables WHERE schemaname = 'outlast' ORDER BY 1")]
    return [table for table in tables if sql(f"SELECT 1 FROM outlast.{table} t WHERE strpos(t::text, %s) > 0", text)]


def test_an_erased_run_is_gone_from_every_route_and_then_from_the_bucket(deploy, sql):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=Rules(write="ask"))
    client, waiting, other = deployment.client, run(deployment, LARGE, thread_id="t"), run(deployment, LARGE)
    id, [approval] = waiting.run_id, waiting.approvals
    client.messages(id)  # so that the api is warm
    report = client.erase_run(id)

    assert (report.status, report.runs_deleted, report.events_scrubbed, report.by) == ("erased", 1, 4, "first")
    for attempt in (
        *(client.get, client.messages, client.export_state, client.cancel, client.events_link),
        lambda id: list(client.events(id)),
        lambda id: client.fork(id, "hi"),
        lambda id: client.steer(id, "hi"),
        lambda id: client.approve(id, approval.signal),
    ):
        with pytest.raises(ApiError, match="no run"):
            attempt(id)
    assert [each.run_id for each in (*client.runs(), *client.approvals())] == [other.run_id] * 2
    assert client.erase_run(id) == report

    deployment.advance(timedelta(minutes=36))
    assert (client.erasure(report.id).status, client.erasure(report.id).blobs_deleted) == ("swept", 2)
    assert {key.partition("/")[0] for key in deployment._cloud.blobs} == {other.run_id}
    assert (rows_naming(sql, id), shop.ran) == (["audit", "erasures"], [])
    assert LARGE not in str(client.messages(run(deployment, thread_id="t").run_id))


@pytest.mark.parametrize("step", ["model", "tool"])
@pytest.mark.parametrize("chain", [False, True])
def test_a_worker_that_is_still_running_cannot_bring_it_back(deploy, sql, step, chain):
    def erase(messages=None) -> str:
        reports.append(deployment.client.erase_run(started.run_id))
        erasure.sweep_prefixes(deployment._engine)
        return LARGE

    script, reports = Script(erase if step == "model" else call("erase")), []
    deployment = deploy(script.agent(tools=[erase]), settings={"tool_output_limit": 0}, options={"chain": chain})
    started = deployment.client.start("support", "hi")
    deployment.drain()

    assert deployment._cloud.blobs  # written after the first sweep, under a key that is stored nowhere
    deployment.advance(timedelta(minutes=36))
    assert (deployment._cloud.blobs, len(script.requests)) == ({}, 1)
    assert rows_naming(sql, started.run_id) == ["audit", "erasures"]


def test_copies_are_reported_or_erased_too(deploy):
    deployment = deploy(Script().agent())
    client = deployment.client
    first, second, third = (run(deployment, thread_id="t") for _ in range(3))
    fork, unrelated = client.fork(third.run_id, "again"), run(deployment)

    assert client.erase_run(second.run_id).copies == [third.run_id, fork.run_id]
    assert len(client.messages(third.run_id)) == 6
    report = client.erase_run(first.run_id, copies=True)
    assert (report.runs_deleted, report.copies, [each.run_id for each in client.runs()]) == (3, [], [unrelated.run_id])


def test_a_tenant_is_shut_out_at_once_and_erased_in_batches_even_if_a_sweep_dies(deploy, sql, monkeypatch):
    monkeypatch.setattr(erasure, "RUNS_PER_BATCH", 1)
    monkeypatch.setattr(erasure, "BATCHES", 2)
    deployment = deploy(Billed().agent(), response_cache=True)
    client, acme = deployment.client, client_with(deployment, "caller", "acme")
    client.set_budget("day", tenant="acme", tokens=10**6)
    client.set_limits("acme", starts_per_minute=100)
    kept = run(deployment, tenant="other")
    for number in range(4):
        run(deployment, str(number), tenant="acme")
    open_run = acme.start("support", LARGE)
    report = client.erase_tenant("acme")

    assert (report.status, report.runs_deleted, report.api_keys_deleted) == ("erasing", 2, 1)
    assert open_run.run_id not in [each.run_id for each in client.runs()]
    with pytest.raises(ApiError, match="unknown or was revoked"):
        acme.start("support", "hi")
    with pytest.raises(ApiError, match="being erased"):
        client.start("support", "hi", tenant="acme")

    sql("ALTER TABLE outlast.prefixes RENAME TO away")
    with pytest.raises(psycopg.errors.UndefinedTable):
        deployment.advance(60)
    sql("ALTER TABLE outlast.away RENAME TO prefixes")
    assert client.erase_tenant("acme").id == report.id
    for _ in range(5):
        deployment.advance(timedelta(minutes=36))

    report = client.erasure(report.id)
    assert (report.status, report.runs_deleted, report.cache_entries_deleted, report.blobs_deleted) == (
        "swept",
        5,
        4,
        1,
    )
    assert rows_naming(sql, "acme") == ["audit", "erasures"]
    assert [(total.tenant, total.requests) for total in client.usage(["tenant"])] == [("other", 1), (None, 4)]
    assert [each.run_id for each in client.runs()] == [kept.run_id]
    assert run(deployment, tenant="acme").status == "completed"


@pytest.mark.parametrize("chain", [False, True])
def test_no_tool_starts_in_a_run_that_its_tenants_erasure_has_yet_to_reach(deploy, monkeypatch, chain):
    def erase(messages):
        assert deployment.client.erase_tenant("acme").runs_deleted == 0
        return call("read")

    def read():
        ran.append(True)

    monkeypatch.setattr(erasure, "BATCHES", 0)
    ran, tool = [], Tool(read, metadata={"effect": "read_only"})
    deployment = deploy(Script(erase).agent(tools=[tool]), options={"chain": chain})
    started = deployment.client.start("support", "hi", tenant="acme")
    deployment.drain()

    assert (ran, deployment.client.get(started.run_id).status) == ([], "cancelled")


def test_a_deleted_runs_reservation_does_not_deadlock_with_its_erasure(deploy, sql, outlast_database):
    deploy(Script().agent())
    sql("""INSERT INTO outlast.ledger (run_id, task, attempt, number, tenant, kind, model, input_tokens, output_tokens)
           VALUES ('gone', 'model:1', 1, 0, 'acme', 'support', 'test', 1, 1)""")
    with ThreadPoolExecutor(1) as pool, psycopg.connect(outlast_database) as erasing:
        erasing.execute("SELECT outlast.lock_spending('acme')")
        reserving = pool.submit(sql, "SELECT verdict FROM outlast.reserve('gone', 'model:1', 1, 0, '{}')")
        while not (reserving.done() or erasing.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount):
            pass
        erasing.execute("SELECT FROM outlast.ledger FOR UPDATE NOWAIT")

    assert (reserving.result(), sql("TABLE outlast.ledger")) == ([("fenced",)], [])


def test_erasing_a_run_gives_no_budget_back(deploy):
    deployment = deploy(Billed().agent())
    client = deployment.client
    client.set_budget("month", tenant="acme", tokens=10**6)
    client.erase_run(run(deployment, tenant="acme").run_id)

    assert next(client.budgets()).spent_tokens == 30


def test_ended_runs_are_deleted_at_their_tenants_age_a_batch_at_a_time(deploy, monkeypatch):
    monkeypatch.setattr(erasure, "RUNS_PER_BATCH", 2)
    monkeypatch.setattr(erasure, "BATCHES", 1)
    shop = Shop(lambda messages: call("refund", amount=1) if messages[0].parts[0].content == "wait" else "done")
    deployment = deploy(shop.agent(), policy=Rules(write="ask"), approval_timeout=timedelta(days=365))
    client = deployment.client
    for tenant in ("brief", "long", "default", "default", None):
        run(deployment, LARGE, tenant=tenant)
    run(deployment, "wait", tenant="waiting")
    for tenant, days in ((None, 7), ("brief", 1), ("long", 30)):
        client.set_limits(tenant, retention_days=days)

    def left_after(**time):
        deployment.advance(timedelta(**time))
        return sorted(str(each.tenant) for each in client.runs())

    assert len(left_after(hours=23)) == 6
    assert "brief" not in left_after(days=5)
    assert len(left_after(days=2)) == 3
    assert left_after(minutes=1) == ["long", "waiting"]
    assert (left_after(days=30), deployment._cloud.blobs, len(list(client.ledger()))) == (["waiting"], {}, 6)
