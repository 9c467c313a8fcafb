import logging
from datetime import timedelta

import pytest
from pydantic_ai import UserPromptPart

from outlast import Rules
from tests.agents.bot import AGENT, Bot, book, fail, ops, remember, tell
from tests.scripted import call, run


def test_a_run_goes_on_after_its_delay_with_no_turn_or_delivery_repeated(deploy):
    bot, delivered = Bot(go=[book(60, "SECRET PLAN")], followup=[call("refund", amount=1)]), []
    deployment = deploy(bot.agent(), followups=True, deliver=delivered.append, max_steps=1)
    started = deployment.client.start("support", "go")
    deployment.advance(3599)
    assert (bot.heard, deployment.client.get(started.run_id).status) == (["go"], "running")

    deployment.redeploy(deployment._harness)
    ended = deployment.client.wait(started.run_id)
    deployment.drain()
    assert (ended.output, ended.usage.requests, bot.heard) == ("re: followup", 4, ["go", "followup"])
    assert [(d.key, d.text) for d in delivered] == [
        (f"{ended.run_id}:1", "re: go"),
        (f"{ended.run_id}:2", ended.output),
    ]
    parts = [part for message in bot.requests[-1] for part in message.parts]
    assert [part.part_kind for part in parts if "SECRET PLAN" in str(part)] == ["tool-call"]
    assert ("read-only" in bot.result, bot.ran) == (True, [])


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([book(), book(6)], "already booked"),
        ([book(prompt="x" + " " * 2000)], "2000 characters"),
        ([book(0.9)], "1 to 120 minutes"),
        ([book(121)], "1 to 120 minutes"),
    ],
)
def test_a_booking_is_refused(deploy, calls, cause):
    bot = Bot(go=[calls])
    deployment = deploy(bot.agent(), followups={"max_delay": timedelta(hours=2)})
    assert (tell(deployment, "go").wake_reason is None, cause in bot.result) == (len(calls) == 1, True)


def test_a_chain_ends_at_its_limit_and_a_persons_message_begins_a_new_one(deploy):
    bot = Bot(go=[book()], followup=[book(6)])
    deployment = deploy(bot.agent(), followups={"max_chain": 2})
    for _ in range(2):
        tell(deployment, "go")
        deployment.crash_next("tool")
        deployment.advance(3600)
        assert "2 follow-ups in a row" in bot.result
    assert bot.heard == ["go", "followup", "followup"] * 2


@pytest.mark.parametrize("named", [False, True])
def test_the_token_cap_spans_the_chain(deploy, named):
    bot = Bot(go=[book()], followup=[book(6)])
    deployment = deploy(bot.agent(), followups=True, max_total_tokens=45)
    tell(deployment, "go") if named else run(deployment, "go")
    deployment.advance(3600)
    assert (ops(deployment)[-1].stop, len(bot.requests)) == ("tokens_exhausted", 5)


@pytest.mark.parametrize("named", [False, True])
def test_a_stop_drops_the_booking(deploy, named):
    bot = Bot(go=[book(), call("lookup")])
    deployment = deploy(bot.agent(), followups=True, max_steps=1)
    tell(deployment, "go") if named else run(deployment, "go")
    deployment.advance(3600)
    assert [(run.stop, run.followup_dropped) for run in ops(deployment)] == [("steps_exhausted", True)]


def test_an_agents_delay_counts_from_the_ops_end_and_its_call_outlives_the_window(deploy):
    bot = Bot(go=[book(10, "SECRET PLAN")], followup=[[call("refund", amount=1), remember("x")]])
    deployment = deploy(bot.agent(), followups={"allow_actions": True}, memory=True, window=2)
    deployment.crash_next("tool")
    agent = tell(deployment, "go")
    assert (agent.wake_reason, agent.next_wake_at - agent.last_active_at) == ("followup", timedelta(minutes=10))
    tell(deployment, "meanwhile")
    deployment.advance(timedelta(days=1))
    parts = [part for message in bot.requests[-1] for part in message.parts]
    assert [isinstance(part, UserPromptPart) for part in parts if "SECRET PLAN" in str(part)] == [False]
    assert (bot.heard, bot.ran, tell(deployment).memory) == (["go", "meanwhile", "followup"], [("refund", 1)], {})


def test_clearing_the_transcript_drops_the_booking(deploy):
    deployment = deploy(Bot(go=[book()]).agent(), followups=True)
    tell(deployment, "go")
    assert deployment.client.control(AGENT, "clear_transcript").next_wake_at is None


def test_the_default_delivery_logs_a_size_and_never_the_text(deploy, caplog):
    deployment = deploy(Bot(go=["SECRET"]).agent(), deliver=True)
    with caplog.at_level(logging.INFO, "outlast"):
        ended = run(deployment, "go")
        deployment.drain()
    assert [(r.run_id, r.characters) for r in caplog.records if r.msg == "delivery"] == [(ended.run_id, 6)]
    assert "SECRET" not in str([vars(record) for record in caplog.records])


@pytest.mark.parametrize(
    ("replies", "sent"),
    [
        (["  "], []),
        ([fail], []),
        ([["Looking.", call("lookup")]], [("Looking.", "The run stopped early: steps_exhausted.")]),
        ([call("lookup")], [("", "The run stopped early: steps_exhausted.")]),
    ],
)
def test_what_is_delivered(deploy, replies, sent):
    delivered = []
    deployment = deploy(Bot(go=replies).agent(), deliver=delivered.append, max_steps=0)
    tell(deployment, "go")
    deployment.drain()
    assert [(delivery.text, delivery.notice) for delivery in delivered] == sent


def test_a_delivery_is_retried_under_one_key_and_holds_up_nothing(deploy):
    async def deliver(delivery):
        tries.append((delivery.agent, delivery.key))
        if len(tries) < 4:
            raise ConnectionError

    tries = []
    deployment = deploy(Bot().agent(), deliver=deliver)
    deployment.crash_next("deliver")
    agent = tell(deployment, "go")
    assert (agent.status, agent.last_error) == ("idle", None)
    deployment.advance(timedelta(days=2))
    assert tries == [(AGENT, f"{agent.incarnation}:s1:1")] * 4


def test_the_loop_guard_lets_a_run_poll_across_follow_ups(deploy):
    polls = [call("lookup"), book(60)]
    bot = Bot(watch=polls, followup=polls)
    deployment = deploy(bot.agent(), followups={"max_chain": 7})
    run_id = deployment.client.start("support", "watch").run_id
    deployment.advance(8 * 3600)

    assert (deployment.client.get(run_id).stop, bot.heard.count("followup")) == ("completed", 7)


@pytest.mark.parametrize("answered_after", [0, 2 * 3600])
def test_a_steer_wakes_a_run_that_sleeps_and_its_follow_up_still_comes_once(deploy, answered_after):
    bot, delivered = Bot(go=[book(60)], now=[call("refund", amount=1)]), []
    deployment = deploy(
        bot.agent(), followups=True, deliver=delivered.append, policy=Rules(write="ask"), approval_timeout=9999
    )
    client, began = deployment.client, deployment.now
    run_id = client.start("support", "go").run_id
    deployment.advance(600)
    client.steer(run_id, "now")
    deployment.crash_next("model")
    [approval] = client.wait(run_id).approvals
    deployment.advance(answered_after)
    client.approve(run_id, approval.signal)
    ended = client.wait(run_id)
    deployment.drain()

    assert [each.text for each in delivered] == ["re: go", "re: now", "re: followup"]
    assert (ended.ended_at - began).total_seconds() == (630 + answered_after if answered_after else 3600)
