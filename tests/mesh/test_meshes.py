from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

from outlast import ApiError, Harness, Rules
from tests.agents.bot import AGENT, Bot, ops, step_until, tell, texts
from tests.mesh.team import ask, peers
from tests.scripted import call, run

HOUR = 3600
IN_MESH = {"mesh": "desk", "max_output_tokens": 10}


def leave_room(deployment, sql, room):
    """A budget for this hour that has been spent but for `room` tokens."""
    deployment.advance(HOUR - deployment.now.timestamp() % HOUR)
    deployment.client.set_mesh_budget("desk", HOUR, tokens=100_000)
    sql("UPDATE outlast.mesh_budgets SET spent_tokens = 100000 - %s", room)


def test_a_refused_agent_parks_and_its_message_runs_first_when_the_period_ends(team, sql):
    bot, delivered = Bot(), []
    deployment = team(bot, support=IN_MESH | {"heartbeat": {"every": 600}, "deliver": delivered.append}, helper={})
    leave_room(deployment, sql, 5)
    deployment.crash_next("model")
    agent = tell(deployment, "one", "two")
    assert (agent.status, agent.held, agent.wake_reason, bot.requests) == ("parked", 2, "budget", [])
    assert [each.agent_id for each in deployment.client.agents(mesh="desk", status="parked")] == [AGENT]
    assert (run(deployment).stop, run(deployment, kind="helper").stop) == ("budget_exceeded", "completed")

    deployment.advance(HOUR)
    assert (bot.heard, texts(deployment)) == (["hello", "one", "two"], ["one", "re: one", "two", "re: two"])
    assert [delivery.text for delivery in delivered if delivery.agent] == ["re: one", "re: two"]
    assert next(deployment.client.meshes()).budget.spent_tokens == 20


def test_an_op_that_has_run_a_tool_goes_on_from_there_once_a_higher_budget_unparks_it(team, sql):
    def spend(messages):
        sql("UPDATE outlast.mesh_budgets SET spent_tokens = 200000")
        return ask()

    bot = Bot(go=[spend])
    deployment = team(bot, support=IN_MESH | peers("helper"), helper={})
    leave_room(deployment, sql, 50_000)
    assert tell(deployment, "go", "next").status == "parked"
    assert [(each.stop, each.mesh) for each in ops(deployment)] == [("budget_exceeded", "desk")] * 2
    assert deployment.client.set_mesh_budget("desk", "month", tokens=10**6).budget.spent_tokens == 10
    deployment.drain()
    assert (texts(deployment), bot.heard) == (["go", "re: go", "next", "re: next"], ["go", "next"])


def test_a_message_that_does_not_fit_even_an_unspent_budget_waits_for_a_higher_one(team):
    deployment = team(Bot(), support=IN_MESH)
    deployment.client.set_mesh_budget("desk", "day", tokens=5)
    assert (tell(deployment, "go").status, ops(deployment)[0].stop) == ("parked", "budget_exceeded")
    assert deployment.client.set_mesh_budget("desk", "day").budget is None
    deployment.drain()
    assert texts(deployment) == ["go", "re: go"]
    with pytest.raises(ApiError, match="No deployed agent"):
        deployment.client.set_mesh_budget("dusk", "day", tokens=5)


def test_runs_of_many_tenants_cannot_pass_the_cap_together(team, outlast_database):
    deployment = team(Bot(), support=IN_MESH)
    deployment.client.set_mesh_budget("desk", "day", tokens=1000)
    started = [deployment.client.start("support", "hi", tenant=f"t{n}").run_id for n in range(24)]

    def reserve(run_id):
        need = '{"model": "m", "input": 90, "output": 10, "mesh": "desk"}'
        with psycopg.connect(outlast_database, autocommit=True) as connection:
            return connection.execute(
                "SELECT verdict FROM outlast.reserve(%s, 'decide', 0, 0, %s)", (run_id, need)
            ).fetchone()

    with ThreadPoolExecutor(12) as threads:
        assert sorted(threads.map(reserve, started)) == [("blocked",)] * 14 + [("granted",)] * 10


def test_a_cost_cap_covers_the_tree_and_an_unpriced_child_is_flagged(team):
    bot, free = (
        Bot(hello=[ask(task="idle"), ask("clerk")], work=[call("lookup", order=str(n)) for n in range(8)]),
        Bot(),
    )
    unpriced = free.agent().model
    unpriced._model_name = "free"
    prices = {bot.agent().model.model_id: {"input": 0, "output": 1}}  # a turn reserves 10 millionths, and costs 3
    profile = peers("helper", "clerk") | {"budget_usd_micros": 25, "max_output_tokens": 10}
    deployment = team(
        bot, {"prices": prices, "models": {"free": unpriced}}, support=profile, helper={"route": "free"}, clerk={}
    )
    root = run(deployment)
    [total] = deployment.client.usage([], run_id=root.run_id)
    assert (root.stop, root.delegations[1].stop, root.unpriced) == ("budget_exceeded", "budget_exceeded", 1)
    assert (total.cost_usd_micros, total.unpriced, total.requests) == (18, 1, root.usage.requests)


def test_pausing_a_mesh_interrupts_and_pauses_its_agents_before_held_work_runs(team):
    bot = Bot(go=[call("refund", amount=1)])
    deployment = team(bot, support=IN_MESH | {"policy": Rules(write="ask")}, helper={})
    client = deployment.client
    tell(deployment, "go", "held")
    for agent in ("support/idle", "helper/outside"):
        tell(deployment, "hi", agent=agent)
    change = client.pause_mesh("desk", "incident")
    deployment.advance(timedelta(days=1))
    assert [agent.status for agent in client.agents()] == ["paused", "paused", "idle"]
    assert (change.agents, client.agent(AGENT).pause_reason, ops(deployment)[0].stop) == (2, "incident", "interrupted")
    assert (list(client.approvals()), next(client.audit()).details, "held" in bot.heard) == (
        [],
        {"mesh": "desk"},
        False,
    )
    assert (client.resume_mesh("desk").agents, tell(deployment).last_answer) == (2, "re: held")


def test_a_budget_raised_during_a_pause_unparks(team, sql):
    deployment = team(Bot(), support=IN_MESH)
    client = deployment.client
    leave_room(deployment, sql, 5)
    assert tell(deployment, "one").status == "parked"
    client.pause_mesh("desk", "incident")
    client.set_mesh_budget("desk", HOUR, tokens=10**9)
    client.resume_mesh("desk")
    deployment.drain()
    assert client.agent(AGENT).status == "idle"


def test_a_raised_budget_unparks_a_schedule(outlast_deploy, sql):
    harness, bot = Harness(), Bot()
    harness.add(bot.agent(), **IN_MESH)
    harness.schedule("sweep", "support", every=300)
    deployment = outlast_deploy(harness)
    leave_room(deployment, sql, 5)
    deployment.advance(400)
    assert ops(deployment)[-1].stop == "budget_exceeded"
    deployment.client.set_mesh_budget("desk", HOUR)  # removed
    bot.heard.clear()
    deployment.advance(1200)
    assert bot.heard == ["tick"] * 4


def test_a_mesh_pause_interrupts_the_op_of_an_agent_that_is_already_paused(team):
    bot = Bot(go=[call("lookup"), call("refund", amount=1)])
    deployment = team(bot, support=IN_MESH)
    deployment.client.send(AGENT, "go")
    step_until(deployment, lambda: bot.requests)
    deployment.client.control(AGENT, "pause")
    deployment.client.pause_mesh("desk", "incident")
    deployment.drain()
    assert (ops(deployment)[0].stop, ("refund", 1) in bot.ran) == ("interrupted", False)


def test_a_pause_of_the_mesh_stops_passes(team):
    bot = Bot()
    deployment = team(bot, support=IN_MESH | {"memory": True, "episodes": True})
    deployment.advance(120)
    tell(deployment, "hi")
    deployment.client.pause_mesh("desk", "incident")
    deployment.advance(5 * HOUR)
    assert bot.heard == ["hi"]
