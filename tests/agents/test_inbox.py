import asyncio
from datetime import timedelta

import pytest
from pydantic_ai import Agent

from outlast import ApiError, Harness, Rules
from outlast.features.agents import inbox
from outlast.local import in_process
from tests.agents.bot import AGENT, Bot, fail, ops, step_until, tell, texts
from tests.api.test_access import client_with
from tests.scripted import call, stored_results


@pytest.mark.parametrize("chain", [False, True])
def test_messages_run_one_at_a_time_in_order_and_once_despite_crashes(deploy, chain):
    bot = Bot(two=[call("refund", amount=1)])
    deployment = deploy(bot.agent(), options={"chain": chain})
    client = deployment.client
    with pytest.raises(ApiError, match="no agent support/a"):
        client.agent(AGENT)
    receipts = [client.send(AGENT, text, id=text) for text in ("one", "two", "one", "three")]
    assert (client.agent(AGENT).held, len(ops(deployment))) == (2, 1)
    assert [receipt.run_id is None for receipt in receipts] == [False, True, False, True]

    deployment.crash_next("model")
    deployment.crash_next("tool")
    agent = client.wait_for_agent(AGENT)
    assert texts(deployment) == ["one", "re: one", "two", "re: two", "three", "re: three"]
    assert (agent.status, agent.segments, agent.tokens_used, agent.last_answer) == ("idle", 3, 40, "re: three")
    assert [run.run_id for run in ops(deployment)] == [f"{agent.incarnation}:s{n}" for n in (1, 2, 3)]
    assert len(set(bot.keys)) == 1

    assert client.send(AGENT, "two", id="two").run_id == f"{agent.incarnation}:s2"
    assert client.wait_for_agent(AGENT).segments == 3


@pytest.mark.parametrize("id", ["support/a b", "support/é", "support/" + "a" * 201, "support/a:b", "support/..", "a"])
def test_a_bad_id_is_refused(deploy, id):
    client = deploy(Bot().agent()).client
    with pytest.raises(ApiError, match=r"name|\bid\b"):
        client.send(id, "hi")
    assert list(client.agents()) == []


def test_the_longest_name_works_and_an_unknown_kind_or_a_misspelt_control_does_not(deploy):
    deployment = deploy(Bot().agent())
    assert tell(deployment, "hi", agent="support/" + "a.@+_-Z9" * 25).last_answer == "re: hi"
    with pytest.raises(ApiError, match="no agent of kind 'sales'"):
        deployment.client.send("sales/a", "hi")
    with pytest.raises(ApiError, match="no agent support/b"):
        deployment.client.control("support/b", "pause")


def test_each_tenant_has_its_own_agent_of_a_name(deploy):
    deployment = deploy(Bot().agent())
    acme = client_with(deployment, "caller", "acme")
    acme.send(AGENT, "ours", tenant="other")
    assert tell(deployment, "theirs", tenant="other").last_answer == "re: theirs"
    assert (acme.wait_for_agent(AGENT).last_answer, acme.agent(AGENT).segments) == ("re: ours", 1)


def test_a_pause_holds_messages_and_a_full_inbox_refuses_the_next(deploy, monkeypatch):
    assert inbox.MAX_HELD == 256
    monkeypatch.setattr(inbox, "MAX_HELD", 2)
    bot = Bot()
    deployment = deploy(bot.agent())
    client = deployment.client
    client.send(AGENT, "one")
    assert client.control(AGENT, "pause", reason="audit").pause_reason == "audit"
    tell(deployment, "two", "three")
    with pytest.raises(ApiError, match="already holds") as refusal:
        client.send(AGENT, "four", id="m4")
    deployment.advance(timedelta(days=1))
    agent = client.agent(AGENT)
    assert (refusal.value.status, agent.status, agent.held, bot.heard) == (429, "paused", 2, ["one"])
    assert (agent.last_error.code, agent.last_error.message_id) == ("inbox_full", "m4")

    client.control(AGENT, "resume")
    agent = tell(deployment, "four", id="m4")
    assert (bot.heard, agent.pause_reason, agent.last_error) == (["one", "two", "three", "four"], None, None)


def test_a_failed_op_costs_its_tokens_and_says_why(deploy):
    deployment = deploy(Bot(bad=[call("lookup"), fail]).agent())
    tell(deployment, "one")
    agent = tell(deployment, "bad", id="m")
    assert (agent.last_error.code, agent.last_error.message_id, agent.tokens_used) == ("agent_error", "m", 20)
    assert "the model broke" in agent.last_error.message
    assert (agent.last_answer, texts(deployment)) == ("re: one", ["one", "re: one", "bad"])
    assert tell(deployment, "two").last_error is None


def test_clearing_the_transcript_holds_even_against_an_op_in_flight(deploy):
    bot = Bot()
    deployment = deploy(bot.agent())
    tell(deployment, "one")
    deployment.client.send(AGENT, "two")
    deployment.client.control(AGENT, "clear_transcript")
    tell(deployment, "three")
    assert texts(deployment) == ["three", "re: three"]


def test_the_window_is_cut_at_a_users_message_and_never_parts_a_call_from_its_result(outlast_deploy):
    bot, harness = Bot(go=[[call("lookup", order="A"), call("lookup", order="B")]]), Harness()
    for window in range(1, 11):
        harness.add(bot.agent(f"w{window}"), window=window)
    deployment = outlast_deploy(harness, chain=True)
    for window in range(1, 11):
        tell(deployment, "go", "hi", "go", "last", agent=f"w{window}/a")
        *earlier, _ = bot.requests[-1]
        assert len(earlier) == max(size for size in (0, 2, 4, 6, 10) if size <= window)
        parts = [part for message in earlier for part in message.parts]
        calls, results = ([p.tool_call_id for p in parts if p.part_kind == k] for k in ("tool-call", "tool-return"))
        assert calls == results


def test_a_system_prompt_outlives_the_window(deploy):
    bot = Bot()
    tell(deploy(bot.agent(system_prompt="Be brief."), window=2), "one", "two", "three")
    for request in bot.requests:
        parts = [part for message in request for part in message.parts]
        assert [part.content for part in parts if part.part_kind == "system-prompt"] == ["Be brief."]
    assert len(bot.requests[-1]) == 3


def test_an_approval_shows_on_the_agent_and_the_inbox_keeps_moving_across_a_deploy(deploy):
    bot = Bot(refund=[call("refund", amount=1)])
    deployment = deploy(bot.agent(), policy=Rules(write="ask"))
    client, agent = deployment.client, tell(deployment, "refund", "next")
    assert [a.agent_id for a in client.agents(status="waiting_approval")] == [AGENT]

    (harness := Harness()).add(Agent(bot.agent().model, name="support", instructions="New."))
    deployment.redeploy(harness)
    client.approve(agent.approvals[0].run_id, agent.approvals[0].signal)
    assert client.wait_for_agent(AGENT).last_answer == "re: next"
    assert ("was removed" in bot.result, bot.ran, bot.infos[-1].instructions) == (True, [], "New.")


def test_a_client_waits_for_a_condition_or_times_out(deploy):
    deployment = deploy(Bot().agent(), heartbeat={"every": 3600})
    tell(deployment, "hi")
    assert deployment.client.wait_for_agent(AGENT, lambda agent: agent.segments == 3).last_answer == "re: tick"
    with pytest.raises(TimeoutError):
        deployment.client.wait_for_agent(AGENT, lambda agent: agent.held, timeout=0)


def test_an_idle_agent_has_no_task_and_no_message(deploy, sql):
    deployment = deploy(Bot().agent())
    agent = tell(deployment, "hi")
    deployment.drain()
    assert (sql("TABLE outlast.tasks"), deployment._cloud.next_due) == ([], None)
    with pytest.raises(ApiError, match="named agent's"):
        deployment.client.start("support", "hi", thread_id=agent.incarnation)


def test_a_tenants_limits_hold_for_messages(deploy):
    deployment = deploy(Bot().agent())
    deployment.client.set_limits("acme", open_runs=1)
    deployment.client.send(AGENT, "one", tenant="acme")
    with pytest.raises(ApiError, match="open_runs"):
        deployment.client.send("support/b", "two", tenant="acme")
    deployment.drain()
    assert len(list(deployment.client.agents())) == 1
    assert tell(deployment, "two", agent="support/b", tenant="acme").segments == 1


def test_a_steer_joins_the_running_op_or_else_runs_as_a_message_but_never_both(outlast_deploy):
    bot, harness = Bot(go=[call("lookup")]), Harness()
    harness.add(bot.agent())
    deployment, segments = outlast_deploy(harness), set()
    for steps in range(13):
        agent = f"support/{steps}"
        deployment.client.send(agent, "go")
        for _ in range(steps):
            deployment.step()
        segments.add(tell(deployment, "left", "left", agent=agent, id="s", urgency="steer").segments)
        assert texts(deployment, agent).count("left") == 1
        assert texts(deployment, agent)[-1] == "re: left"
    assert segments == {1, 2}


def test_a_steer_that_a_stopped_op_never_read_runs_as_a_message(deploy):
    bot = Bot(go=[call("refund", amount=1)])
    deployment = deploy(bot.agent(), policy=Rules(write="ask"))
    waiting = tell(deployment, "go")
    tell(deployment, "left", id="s", urgency="steer")
    deployment.client.cancel(waiting.run_id)
    assert (tell(deployment).segments, texts(deployment)) == (2, ["go", "left", "re: left"])


def test_an_interrupt_rejects_an_approval_and_runs_before_what_is_held(deploy):
    bot = Bot(go=[call("refund", amount=1)])
    deployment = deploy(bot.agent(), policy=Rules(write="ask"))
    [approval] = tell(deployment, "go", "later").approvals
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    deployment.crash_next("setup")
    deployment.advance(60)
    first = ops(deployment)[0]
    assert (first.stop, bot.heard, bot.ran) == ("interrupted", ["go", "stop", "later"], [])
    assert stored_results(deployment, first)[0]["outcome"] == "denied"
    with pytest.raises(ApiError, match="too late"):
        deployment.client.approve(approval.run_id, approval.signal)
    assert tell(deployment, "idle", urgency="interrupt").last_answer == "re: idle"


def interrupt(deployment):
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    message = deployment._cloud.receive()
    deployment._deliver(message)


def test_an_interrupt_lets_a_tool_finish_and_skips_the_rest_of_the_round(deploy):
    def slow() -> str:
        interrupt(deployment)
        return "finished"

    bot = Bot(go=[[call("slow"), call("refund", amount=1)]])
    deployment = deploy(bot.agent(tools=[slow]))
    assert tell(deployment, "go").last_answer == "re: stop"
    assert [part["outcome"] for part in stored_results(deployment, ops(deployment)[0])] == ["success", "skipped"]
    assert (bot.ran, texts(deployment)) == ([], ["go", "stop", "re: stop"])


@pytest.mark.parametrize("during", ["model", "tool"])
def test_an_interrupt_cancels_a_turn_or_an_interruptible_tool(deploy, monkeypatch, during):
    async def hang(messages=None) -> str:
        try:
            await asyncio.to_thread(interrupt, deployment)
            await asyncio.Event().wait()
        finally:
            cancelled.append(during)

    monkeypatch.setattr(in_process, "LEASE_SECONDS", 0.1)
    bot, cancelled = Bot(go=[hang if during == "model" else call("hang")]), []
    agent = bot.agent()
    agent.tool_plain(hang, metadata={"interruptible": True})
    deployment = deploy(agent)
    assert (tell(deployment, "go").last_answer, cancelled) == ("re: stop", [during])
    assert (ops(deployment)[0].stop, texts(deployment)) == ("interrupted", ["go", "stop", "re: stop"])
    assert (
        during == "model" or "cancelled by an interrupt" in stored_results(deployment, ops(deployment)[0])[0]["content"]
    )


def test_an_interrupt_before_the_op_has_begun_keeps_its_message(deploy):
    bot = Bot()
    deployment = deploy(bot.agent())
    deployment.client.send(AGENT, "go")
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    step_until(deployment, lambda: deployment.client.agent(AGENT).status == "idle")
    assert (bot.heard, texts(deployment)) == (["stop"], ["go", "stop", "re: stop"])
