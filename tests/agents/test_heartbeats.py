import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from outlast import ApiError, Harness, Rules
from outlast.features.agents.options import is_silent
from tests.agents.bot import AGENT, SCOPE, Bot, book, ops, remember, tell, texts
from tests.scripted import call

MINUTE, HOUR = 60, 3600


@pytest.fixture
def scheduled(outlast_deploy):
    def scheduled(bot, settings=None, profile=None, **schedules):
        harness = Harness(**settings or {})
        harness.add(bot.agent(), **profile or {})
        for name, options in schedules.items():
            harness.schedule(name, "support", **options)
        return outlast_deploy(harness)

    return scheduled


def test_schedules_tick_independently_each_with_its_tenant_and_bounds(scheduled):
    bot = Bot(b=[call("lookup")])
    deployment = scheduled(
        bot, a={"every": HOUR, "prompt": "a"}, b={"every": 2 * HOUR, "prompt": "b", "tenant": "acme", "max_steps": 0}
    )
    deployment.advance(4 * HOUR)
    assert sorted((run.tenant or "", run.stop) for run in ops(deployment)) == [
        *[("", "completed")] * 4,
        *[("acme", "steps_exhausted")] * 2,
    ]
    assert ({len(request) for request in bot.requests}, list(deployment.client.agents())) == ({1}, [])
    assert [(s.name, s.next_tick_at - deployment.now) for s in deployment.client.schedules(tenant="acme")] == [
        ("b", pytest.approx(timedelta(hours=2), abs=timedelta(seconds=2)))
    ]


def test_no_tick_starts_while_the_last_waits_and_its_approval_lasts_15_minutes(scheduled):
    bot = Bot(tick=[call("refund", amount=1)])
    profile = {"policy": Rules(write="ask"), "followups": True}
    deployment = scheduled(bot, profile=profile, check={"every": MINUTE, "allow_actions": True})
    client = deployment.client
    [approval] = client.wait(client.tick("check").run_id).approvals
    assert (approval.deadline - deployment.now, "schedule_followup" in bot.tools) == (timedelta(minutes=15), False)
    with pytest.raises(ApiError, match="still running"):
        client.tick("check")
    deployment.advance(15 * MINUTE + 59)
    assert len(ops(deployment)) == 1
    deployment.advance(3)
    assert len(ops(deployment)) == 2


async def never(run):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("precheck", "stop"),
    [(lambda run: run.tenant == "acme", "completed"), (lambda run: False, "skipped"), (never, "skipped")],
)
def test_a_precheck_that_says_no_or_hangs_skips_the_tick(scheduled, precheck, stop):
    bot, delivered = Bot(), []
    settings, profile = {"hook_timeout": 0.05 if precheck is never else 30}, {"deliver": delivered.append}
    deployment = scheduled(bot, settings, profile, check={"every": HOUR, "tenant": "acme", "precheck": precheck})
    deployment.advance(HOUR + 1)
    assert ([run.stop for run in ops(deployment)], len(bot.requests), len(delivered)) == (
        [stop],
        *[stop == "completed"] * 2,
    )


@pytest.mark.parametrize(
    ("text", "silent"),
    [("HEARTBEAT_OK", True), (" **HEARTBEAT_OK**.\n", True), ("HEARTBEAT_OK 3", False), ("é HEARTBEAT_OK", False)],
)
def test_only_the_bare_token_is_silent(text, silent):
    assert is_silent(text) == silent


def test_a_silent_tick_is_not_delivered_and_leaves_no_trace(deploy):
    bot, delivered = Bot(tick=["HEARTBEAT_OK"]), []
    deployment = deploy(bot.agent(), heartbeat={"every": HOUR}, deliver=delivered.append)
    tell(deployment, "hi")
    deployment.crash_next("model")
    deployment.advance(3 * HOUR + 5 * MINUTE)
    assert (len(ops(deployment)), texts(deployment), [d.text for d in delivered]) == (4, ["hi", "re: hi"], ["re: hi"])

    bot.replies["tick"] = ["The disk is full."]
    deployment.advance(HOUR)
    assert texts(deployment)[-1] == delivered[-1].text == tell(deployment).last_answer == "The disk is full."


@pytest.mark.parametrize("allowed", [None, "allow_actions", "allow_memory_writes"])
def test_a_tick_can_neither_act_nor_write_memory_unless_allowed(deploy, allowed):
    bot = Bot(tick=[[call("refund", amount=1), remember("x")]])
    deployment = deploy(bot.agent(), memory=True, heartbeat={"every": HOUR} | ({allowed: True} if allowed else {}))
    tell(deployment, "hi")
    deployment.advance(HOUR + 1)
    did = {"allow_actions": bot.ran, "allow_memory_writes": deployment.client.memory(SCOPE).blocks}
    assert [name for name, done in did.items() if done] == ([allowed] if allowed else [])


def test_a_due_tick_goes_before_held_messages_and_only_one_runs_after_a_pause(deploy):
    bot = Bot(followup=["woke"], later=[book(30)])
    deployment = deploy(bot.agent(), heartbeat={"every": HOUR}, followups=True)
    tell(deployment, "later")
    deployment.client.control(AGENT, "pause")
    assert tell(deployment, "held").next_wake_at is None
    deployment.advance(10 * HOUR)
    deployment.client.control(AGENT, "resume")
    agent = tell(deployment)
    assert bot.heard == ["later", "followup", "tick", "held"]
    assert (agent.wake_reason, round((agent.next_wake_at - deployment.now).total_seconds())) == ("tick", HOUR)


def test_a_custom_heartbeat_can_only_narrow_the_profiles(deploy):
    bot = Bot()
    deployment = deploy(bot.agent(), heartbeat={"every": HOUR, "max_steps": 3})
    client = deployment.client
    for wider in ({"every": 59}, {"allow_actions": True}, {"allow_memory_writes": True}, {"max_steps": 4}):
        with pytest.raises(ApiError, match=next(iter(wider))):
            client.control(AGENT, "set_heartbeat", heartbeat={"every": HOUR} | wider)

    custom = {"every": timedelta(minutes=1), "prompt": "mine"}
    assert client.control(AGENT, "set_heartbeat", heartbeat=custom).heartbeat == {"every": 60, "prompt": "mine"}
    deployment.advance(150)
    assert client.control(AGENT, "set_heartbeat", heartbeat="off").next_wake_at is None
    deployment.advance(2 * HOUR)
    client.control(AGENT, "set_heartbeat", heartbeat="profile")
    deployment.advance(HOUR + 1)
    assert bot.heard == ["mine", "mine", "tick"]


def test_a_deploy_starts_and_stops_the_heartbeats_of_agents_that_exist(deploy):
    bot = Bot()
    deployment = deploy(bot.agent())
    tell(deployment, "hi")
    for heartbeat in ({"every": HOUR}, None):
        (harness := Harness()).add(bot.agent(), heartbeat=heartbeat)
        if heartbeat:
            harness.schedule("check", "support", every=HOUR, prompt="check")
        deployment.redeploy(harness)
        deployment.advance(2 * HOUR + MINUTE)
    assert sorted(bot.heard) == ["check", "check", "hi", "tick", "tick"]


def test_agents_are_listed_by_when_they_wake_in_pages(deploy):
    deployment = deploy(Bot().agent())
    client = deployment.client
    for name, hours in (("c", 3), ("a", 1), ("b", 2), ("d", 9)):
        client.control(f"support/{name}", "set_heartbeat", heartbeat={"every": hours * HOUR})
    tell(deployment, "hi", agent="support/sleeper")
    before = deployment.now + timedelta(hours=4)
    for time in (before, int(before.timestamp() * 1000)):
        assert [a["agent_id"][-1] for a in client._pages("/v1/agents", wakes_before=time, limit=2)] == list("abc")
    assert [a["agent_id"][-1] for a in client._pages("/v1/agents", limit=2)] == list("cabdr")


@pytest.mark.parametrize(
    ("cron", "start", "fires"),
    [
        ("30 2 * * *", datetime(2030, 3, 9, tzinfo=UTC), ["09 07:30", "10 07:00", "11 06:30"]),  # skipped on the 10th
        ("30 1 * * *", datetime(2030, 11, 2, tzinfo=UTC), ["02 05:30", "03 05:30", "04 06:30"]),  # twice on the 3rd
    ],
)
def test_a_cron_schedule_fires_once_a_day_across_a_change_of_the_clocks(deploy, cron, start, fires):
    deployment = deploy(Bot().agent())
    deployment.advance(start - deployment.now)
    (harness := Harness()).add(Bot().agent())
    harness.schedule("nightly", "support", cron=cron, timezone="America/New_York")
    deployment.redeploy(harness)
    deployment.advance(timedelta(days=3))
    assert [f"{run.created_at.astimezone(UTC):%d %H:%M}" for run in ops(deployment)] == fires


@pytest.mark.parametrize(
    ("heartbeat", "cause"),
    [
        ({}, "`every` or `cron`"),
        ({"cron": "0 0 30 2 *"}, "`cron` is not valid"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"every": 60, "timezone": "Mars/Base"}, "no time zone"),
        ({"every": 60, "max_steps": 99}, "max_steps"),
    ],
)
def test_a_bad_heartbeat_is_refused_at_add(heartbeat, cause):
    with pytest.raises(ValueError, match=cause):
        Harness().add(Bot().agent(), heartbeat=heartbeat)
