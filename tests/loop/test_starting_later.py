from datetime import timedelta

import pytest

from outlast import ApiError, Harness
from tests.commands import commands
from tests.loop.shop import Shop
from tests.loop.test_threads import said

DAY = timedelta(days=1)


@pytest.fixture
def shop(outlast_deploy):
    shop, harness = Shop(), Harness()
    harness.add(agent := shop.agent())

    @harness.workflow
    async def job(text: str) -> str:
        return (await agent.run(text)).output

    shop.deployment = outlast_deploy(harness)
    shop.client = shop.deployment.client
    return shop


@pytest.mark.parametrize(("kind", "settings"), [("support", {}), ("job", {}), ("support", {"draws": 1})])
@pytest.mark.parametrize("how", ["start_at", "seconds", "timedelta"])
def test_nothing_happens_until_its_time_and_a_crash_then_loses_nothing(shop, kind, settings, how):
    due = shop.deployment.now + DAY
    when = {"start_at": {"start_at": due}, "seconds": {"delay": 86_400}, "timedelta": {"delay": DAY}}[how]
    shop.client.set_policy("support", "sampling", strategies=["best_of_n"])
    run = shop.client.start(kind, "hi", **when, **settings)
    assert (run.status, run.waiting.reason, run.waiting.retry_at) == ("running", "start", due)

    shop.deployment.advance(DAY - timedelta(seconds=1))
    assert not shop.requests
    shop.deployment.crash_next("model")
    shop.deployment.advance(1)
    assert (len(shop.requests), shop.client.get(run.run_id).waiting) == (1, None)
    assert shop.client.wait(run.run_id).status == "completed"


def test_it_can_be_steered_or_cancelled_meanwhile(shop):
    steered, cancelled = (shop.client.start("support", text, delay=60).run_id for text in "ab")
    shop.client.steer(steered, "more")
    shop.client.cancel(cancelled)
    shop.deployment.advance(59)
    assert not shop.requests

    shop.deployment.advance(1)
    assert [*map(said, shop.requests)] == [["a", "more"]]


def test_a_time_that_has_passed_is_now_and_its_key_still_gives_the_same_run(shop):
    start = {"start_at": shop.deployment.now + timedelta(seconds=5), "idempotency_key": "once"}
    first = shop.client.start("support", "hi", **start)
    shop.deployment.advance(10)

    assert shop.client.start("support", "hi", **start).run_id == first.run_id
    assert shop.client.start("support", "hi", start_at="2001-01-01T00:00:00Z").waiting is None


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ({"delay": -1}, "negative"),
        ({"delay": 400 * DAY}, "a year at most"),
        ({"start_at": "9999-01-01T00:00:00Z"}, "a year at most"),
        ({"start_at": "2001-01-01T00:00:00Z", "delay": 1}, "not both"),
        ({"start_at": "tomorrow"}, "start_at"),
    ],
)
def test_a_bad_time_is_refused(shop, when, cause):
    with pytest.raises(ApiError, match=cause):
        shop.client.start("support", "hi", **when)


def test_the_command_does_not_wait(shop, monkeypatch):
    assert "will begin at" in commands(shop.deployment, monkeypatch)("run", "support", "hi", "--start-at", "2h")
    assert not shop.requests
