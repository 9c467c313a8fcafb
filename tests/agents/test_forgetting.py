from datetime import timedelta

import pytest

from outlast import ApiError, Rules
from outlast.features.tenants import erasure
from tests.agents.bot import AGENT, SCOPE, Bot, ops, remember, tell, texts
from tests.agents.test_episodes import facts
from tests.agents.test_workspaces import files, with_files
from tests.scripted import call
from tests.tenants.test_erasure import LARGE, rows_naming

EVERYTHING = {"memory": True, "episodes": True, "workspace": True, "response_cache": True, "context_reset": True}


def test_one_erase_reaches_all_that_an_agent_kept_and_frees_no_budget(deploy, sql):
    keep = [remember("MARKER"), call("append", text="MARKER"), call("save_progress", notes="MARKER")]
    bot = Bot(MARKER=[keep], wait=[call("refund", amount=1)], episodes=[facts])
    deployment = deploy(with_files(bot), policy=Rules(write="ask"), heartbeat={"every": 600}, **EVERYTHING)
    client, acme = deployment.client, {"tenant": "acme"}
    deployment.advance(timedelta(days=5 if deployment.now.day > 26 else 0))  # clear of the month's end
    client.set_budget("month", tokens=10**6, **acme)
    old = tell(deployment, "MARKER", "wait", "MARKER " + LARGE, **acme)
    client.start_pass(AGENT, **acme)
    assert "MARKER" not in str([sql(f"TABLE outlast.{table}") for table in rows_naming(sql, "")])
    with pytest.raises(ApiError, match="Erase that"):
        client.erase_run(old.run_id)

    report = client.erase_agent(AGENT, **acme)
    assert (report.status, report.runs_deleted, report.entity_states_scrubbed) == ("erased", 4, 1)
    assert (report.facts_erased, report.episodes_erased, report.cache_entries_deleted) == (1, 1, 3)
    assert (report.ledger_rows_deleted, client.erase_agent(AGENT, **acme).id) == (3, report.id)
    with pytest.raises(ApiError, match="no agent"):
        client.agent(AGENT, **acme)
    deployment.advance(timedelta(days=1))
    assert (rows_naming(sql, old.incarnation), rows_naming(sql, AGENT)) == (["audit", "erasures"], [])
    assert (deployment._cloud.blobs, sql("SELECT owner FROM outlast.data_keys")) == ({}, [("deployment",)])
    assert (next(client.budgets()).spent_tokens, len(bot.requests)) == (30, 3)

    new = tell(deployment, "hi", **acme)
    assert (new.incarnation != old.incarnation, new.segments, new.workspace, new.notes) == (True, 1, None, None)
    assert "MARKER" not in f"{bot.requests[-1]} {list(client.episodes(SCOPE, **acme))}"


def test_a_long_lived_agent_is_unreadable_at_once_and_its_rows_go_in_batches(deploy, monkeypatch):
    monkeypatch.setattr(erasure, "RUNS_PER_BATCH", 1)
    monkeypatch.setattr(erasure, "BATCHES", 2)
    deployment = deploy(Bot().agent())
    client = deployment.client
    tell(deployment, *"abcde")
    last = ops(deployment)[-1].run_id
    fork = client.fork(last, "more")
    report = client.erase_agent(AGENT)
    assert (report.status, report.copies) == ("erasing", [fork.run_id])
    with pytest.raises(ApiError, match="no run"):
        client.messages(last)
    deployment.advance(timedelta(hours=1))
    assert (client.erasure(report.id).status, [run.run_id for run in ops(deployment)]) == ("swept", [fork.run_id])


def test_erasing_a_tenant_erases_its_agents_and_memory(deploy, sql):
    deployment = deploy(Bot(go=[remember("tea")]).agent(), **EVERYTHING)
    tell(deployment, "go", tenant="acme")
    report = deployment.client.erase_tenant("acme")
    assert (report.facts_erased, rows_naming(sql, "acme")) == (1, ["audit", "erasures"])


def test_growth_is_linear_and_retention_frees_all_but_what_the_agent_still_reads(deploy, sql):
    bot = Bot(first=[[call("append"), remember("tea")]])
    deployment = deploy(with_files(bot), window=4, workspace=True, memory={"keep": "state"}, options={"chain": True})

    def stored_after(*inputs):
        tell(deployment, *inputs)
        return sql("SELECT sum(pg_column_size(e.*)), count(*) FROM outlast.events e")[0]

    sizes = [stored_after("first", LARGE, *"abc")[0], stored_after(*"abcdefgh")[0], stored_after(*"abcdefgh")[0]]
    assert sizes[2] - sizes[1] < 1.05 * (sizes[1] - sizes[0])
    assert len(sql("SELECT state::text FROM outlast.runs WHERE workflow = 'agent'")[0][0]) < 700

    deployment.advance(60)
    tell(deployment, "x", "y")
    deployment.client.set_limits(retention_days=1)
    deployment.advance(timedelta(days=2))
    deployment.advance(timedelta(hours=1))
    assert [run.run_id.rpartition(":")[2] for run in ops(deployment)] == ["s1", "s23"]
    assert (stored_after()[1] < 40, len(deployment._cloud.blobs), len(sql("TABLE outlast.inbox"))) == (True, 1, 2)
    assert (tell(deployment, "z").memory, files(deployment)) == ({"memory": ["tea"]}, {"a.txt": b"x"})
    assert texts(deployment) == ["y", "re: y", "z", "re: z"]
