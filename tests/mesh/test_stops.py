"""Once a stop is acknowledged, no tool starts anywhere below it."""

import asyncio

import pytest
from pydantic_ai import RunContext
from pydantic_ai.capabilities import Hooks

from outlast import ApiError, Harness, Rules
from tests.agents.bot import Bot, step_until, tell, texts
from tests.api.conftest import http_of
from tests.api.test_access import client_with
from tests.scripted import call, run, stored_results

REFUNDS = [call("refund", amount=1), call("refund", amount=2)]


@pytest.fixture
def desk(outlast_deploy):
    """`lead` hands "work" to two of `helper`, which refund twice."""

    def deploy(bot, *, chain=False, helper=None, **profile):
        harness = Harness()
        bot.replies = {
            "go": [[call("delegate", agent="helper", task="work") for _ in "ab"]],
            "work": REFUNDS,
        } | bot.replies
        harness.add(bot.agent("lead"), mesh="desk", mandate={"peers": ["helper"]}, parallel_children=2)
        harness.add(helper or bot.agent("helper"), mesh="desk", **profile)
        return outlast_deploy(harness, chain=chain)

    return deploy


def begin(client, stop, name="a"):
    if stop == "cancel":
        run_id = client.start("lead", "go").run_id
        return lambda: client.cancel(run_id)
    client.send(f"lead/{name}", "go")
    if stop == "interrupt":
        return lambda: client.send(f"lead/{name}", "stop", urgency="interrupt")
    return lambda: client.pause_mesh("desk")


STOPS = pytest.mark.parametrize("stop", ["cancel", "interrupt", "pause"])


@STOPS
def test_no_queued_write_starts(desk, sql, stop):
    deployment = desk(bot := Bot())
    for steps in range(10, 26, 3):
        stop_it = begin(deployment.client, stop, steps)
        for _ in range(steps):
            deployment.step()
        stop_it()
        before = len(bot.ran)
        deployment.drain()
        assert len(bot.ran) == before

    assert bot.ran
    assert sql("SELECT * FROM outlast.tasks") == sql("SELECT * FROM outlast.ledger WHERE status <> 'ok'") == []


@STOPS
@pytest.mark.parametrize("during", ["after_model_request", "before_tool_validate"])
def test_no_write_that_is_chained_or_already_claimed_starts(desk, stop, during):
    def stop_once(ctx, **given):
        while pending:
            pending.pop()()
        return given.get("response", given.get("args"))

    bot, pending = Bot(), []
    deployment = desk(bot, chain=True, helper=bot.agent("helper", capabilities=[Hooks(**{during: stop_once})]))
    pending.append(begin(deployment.client, stop))
    deployment.drain()

    assert (pending, bot.ran) == ([], [])


@STOPS
def test_open_approvals_are_closed_at_once(desk, stop):
    deployment = desk(bot := Bot(), policy=Rules(write="ask"))
    stop_it = begin(deployment.client, stop)
    deployment.drain()
    [approval, _] = deployment.client.approvals()
    stop_it()

    assert [*deployment.client.approvals()] == []
    with pytest.raises(ApiError, match="too late"):
        deployment.client.approve(approval.run_id, approval.signal)
    deployment.drain()
    assert (bot.ran, [each for each in deployment.client.runs() if not each.ended_at]) == ([], [])


def test_a_tool_that_finishes_after_a_cancel_is_recorded_once(deploy):
    bot = Bot(hello=[call("pay")])
    agent = bot.agent()

    @agent.tool
    def pay(context: RunContext):
        deployment.client.cancel(context.run_id)
        return "paid"

    deployment = deploy(agent)
    cancelled = run(deployment)
    *_, ended, late = deployment.client.events(cancelled.run_id)

    assert (ended.type, late.type, late.late) == ("run_ended", "tool_completed", True)
    assert [result["content"] for result in stored_results(deployment, cancelled)] == ["paid"]
    run(deployment, "and?", thread_id=cancelled.thread_id)
    assert "paid" in repr(bot.requests[-1])


def test_a_turn_that_a_cancel_cuts_short_is_not_logged_as_an_error(deploy, monkeypatch, caplog):
    async def cancel(messages):
        deployment.client.cancel(messages[-1].run_id)
        await asyncio.Event().wait()

    monkeypatch.setattr("outlast.local.in_process.LEASE_SECONDS", 0.03)
    deployment = deploy(Bot(hello=[cancel]).agent())

    assert run(deployment).status == "cancelled"
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_pause_holds_for_an_agent_that_has_not_been_told(desk, monkeypatch):
    deployment = desk(bot := Bot())
    client = deployment.client
    for name in "ab":
        client.send(f"helper/{name}", "work")
    with monkeypatch.context() as patched:
        patched.setattr("outlast.features.mesh.routes.SECONDS_A_REQUEST", -1)
        assert not http_of(deployment).post("/v1/meshes/desk/pause", json={}).json()["finished"]
    deployment.drain()
    assert (bot.requests, {each.status for each in client.agents()}) == ([], {"paused"})
    client.resume_mesh("desk")
    deployment.drain()

    assert texts(deployment, "helper/b") == ["work", "re: work"]


def test_a_pause_or_resume_that_takes_many_requests_ends(desk, monkeypatch):
    client = desk(Bot()).client
    for name in "abc":
        client.send(f"helper/{name}", "work")
    monkeypatch.setattr("outlast.features.mesh.routes.SECONDS_A_REQUEST", -1)

    assert (client.pause_mesh("desk").agents, client.resume_mesh("desk").agents) == (3, 3)


@pytest.mark.parametrize(
    ("paused_by", "role", "undone"), [(None, "operator", False), ("acme", "caller", False), ("acme", "operator", True)]
)
def test_a_tenants_key_undoes_no_pause_from_above(desk, paused_by, role, undone):
    deployment = desk(Bot())
    tell(deployment, "hi", agent="helper/a", tenant="acme")
    client_with(deployment, "operator", paused_by).pause_mesh("desk")
    tenant = client_with(deployment, role, "acme")
    if undone:
        tenant.control("helper/a", "resume")
    else:
        for undo in (lambda: tenant.control("helper/a", "resume"), lambda: tenant.resume_mesh("desk")):
            with pytest.raises(ApiError) as refused:
                undo()
            assert refused.value.status == 403

    assert tell(deployment, "again", agent="helper/a", tenant="acme").last_answer == (
        "re: again" if undone else "re: hi"
    )


def test_mail_that_reaches_a_run_just_as_it_ends_is_dropped(desk, sql):
    deployment = desk(Bot())
    run_id = deployment.client.start("lead", "go").run_id
    step_until(deployment, lambda: sql("SELECT name FROM outlast.tasks WHERE run_id = %s AND type = 'mail'", run_id))
    sql("CREATE TEMPORARY TABLE mail AS SELECT * FROM outlast.tasks WHERE type = 'mail'")
    deployment.client.cancel(run_id)
    sql("INSERT INTO outlast.tasks SELECT * FROM mail ON CONFLICT DO NOTHING")
    deployment.advance(3600)

    assert sql("SELECT name FROM outlast.tasks") == []


def test_a_childs_approvals_are_taken_in_any_order(desk, caplog):
    deployment = desk(
        bot := Bot(go=[call("delegate", agent="helper", task="work")], work=[REFUNDS]), policy=Rules(write="ask")
    )
    for approval in run(deployment, "go", "lead").approvals[::-1]:
        deployment.client.approve(approval.run_id, approval.signal)
        deployment.drain()

    assert (len(bot.ran), [record for record in caplog.records if record.levelname == "ERROR"]) == (2, [])
