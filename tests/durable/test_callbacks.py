"""`wait_for`, and the answers that come early, twice, late or wrong."""

import asyncio
from typing import Annotated

import httpx2
import pytest
from pydantic import AfterValidator, BaseModel

from outlast import ApiError, StepFailed, sleep, step, wait_for
from tests.durable.conftest import events, job


class Payment(BaseModel):
    status: str
    cents: int


def post(deployment, url, body):
    return httpx2.Client(transport=deployment.transport).post(url, json=body)


@pytest.fixture
def urls():
    return []


@pytest.fixture
def shop(deploy_function, urls):
    async def function() -> int:
        await sleep("first", 10)
        try:
            return (await wait_for("paid", Payment, timeout=3600, notify=urls.append)).cents
        except TimeoutError:
            return -1

    return deploy_function(function)


def test_the_url_takes_a_third_partys_own_body_once(shop, urls):
    shop.crash_next("enter")
    shop.crash_next("enter")
    run = job(shop)
    [url], paid = urls, {"status": "ok", "cents": 5, "decision": "theirs"}
    assert (run.status, [each.tool for each in run.deferred]) == ("suspended", ["paid"])

    bodies = [{"status": "ok", "cents": "many"}, paid, paid, paid | {"cents": 6}]
    assert [post(shop, url, body).status_code for body in bodies] == [422, 200, 200, 409]
    assert post(shop, url + "x", paid).status_code == 403
    assert post(shop, url.replace("/result", ""), {"result": paid}).status_code == 403
    assert shop.client.wait(run.run_id).output == 5


@pytest.mark.parametrize("by_name", [False, True])
def test_the_signal_takes_a_result_of_the_right_type(shop, by_name):
    run = job(shop)
    signal = "paid" if by_name else run.deferred[0].signal
    with pytest.raises(ApiError, match=r"result\.cents") as refused:
        shop.client.answer(run.run_id, signal, {"status": "ok", "cents": None})
    shop.client.answer(run.run_id, signal, Payment(status="ok", cents=7))

    assert (refused.value.status, shop.client.wait(run.run_id).output) == (422, 7)


def test_with_no_answer_it_times_out(shop, urls):
    run = job(shop)
    shop.advance(3600)
    assert (shop.client.get(run.run_id).output, post(shop, urls[0], {}).status_code) == (-1, 410)


def test_an_answer_that_comes_before_its_wait_is_kept_and_its_repeat_ignored(shop, urls):
    run = shop.client.start("job")
    for _ in range(2):
        shop.client.answer(run.run_id, "paid", {"status": "ok", "cents": 1})
    with pytest.raises(ApiError, match="came first"):
        shop.client.answer(run.run_id, "paid", {"status": "ok", "cents": 2})

    assert (shop.client.wait(run.run_id).output, urls) == (1, [])


def test_an_early_answer_of_the_wrong_type_is_not_coerced(shop, urls):
    run = shop.client.start("job")
    shop.client.answer(run.run_id, "paid", {"status": "ok", "cents": "1"})
    assert (shop.client.wait(run.run_id).status, len(urls)) == ("suspended", 1)


def test_an_answer_from_inside_notify_is_received(deploy_function):
    async def function():
        return await wait_for("yes", bool, timeout=60, notify=lambda url: post(deployment, url, True))

    deployment = deploy_function(function)
    assert job(deployment).output is True


def test_an_answer_that_only_a_validator_refuses_is_told_and_asked_for_again(deploy_function, urls):
    def even(number):
        assert number % 2 == 0, "odd"
        return number

    async def function():
        return await wait_for("number", Annotated[int, AfterValidator(even)], timeout=60, notify=urls.append)

    deployment = deploy_function(function)
    run = job(deployment)
    post(deployment, urls[0], 3)
    assert deployment.client.wait(run.run_id).status == "suspended"
    post(deployment, urls[1], 4)

    assert deployment.client.wait(run.run_id).output == 4
    assert "odd" in repr(events(deployment, run, "step_completed"))


def test_each_wait_of_a_loop_has_its_own_url(deploy_function, urls):
    async def function():
        return [await wait_for("go", bool, timeout=60, notify=urls.append) for _ in range(2)]

    deployment = deploy_function(function)
    run = job(deployment)
    for _ in range(2):
        post(deployment, urls[0], True)
        assert deployment.client.wait(run.run_id).status == "suspended"
    post(deployment, urls[1], False)
    assert deployment.client.wait(run.run_id).output == [True, False]


def test_a_wait_that_loses_a_race_is_closed(deploy_function, urls):
    async def function():
        racers = [wait_for("go", bool, timeout=9999, notify=urls.append), sleep("deadline", 60)]
        _, [loser] = await asyncio.wait([*map(asyncio.create_task, racers)], return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await sleep("after", 60)

    deployment = deploy_function(function)
    run = job(deployment)
    assert run.status == "suspended"
    deployment.advance(61)

    assert deployment.client.get(run.run_id).deferred == []
    assert "no longer waits" in post(deployment, urls[0], True).json()["detail"]
    assert (deployment.client.wait(run.run_id).status, len(urls)) == ("completed", 1)


def test_a_retry_asks_again_and_sleeps_only_what_was_left(deploy_function, urls):
    async def function():
        asked = wait_for("go", bool, timeout=9999, notify=urls.append)
        return (await asyncio.gather(asked, sleep("nap", 100), step("do", lambda: 1)))[0]

    deployment = deploy_function(function)
    first = job(deployment)
    deployment.advance(70)
    deployment.client.answer(first.run_id, "go", error="no line")
    assert (
        f"{StepFailed.__name__}: 'go' failed with error: no line"
        == deployment.client.wait(first.run_id).failure.message
    )
    second = deployment.client.wait(deployment.client.retry(first.run_id).run_id)
    post(deployment, urls[1], True)

    second = deployment.client.wait(second.run_id)
    assert (second.output, round((second.ended_at - first.created_at).total_seconds())) == (True, 100)


def test_with_no_deployment_it_names_the_fixture():
    with pytest.raises(RuntimeError, match="outlast_deploy"):
        asyncio.run(wait_for("go", bool, timeout=1))
