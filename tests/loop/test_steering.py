import pytest
from pydantic_ai import UsageLimits

from outlast import Rules
from tests.loop.shop import Shop
from tests.loop.test_threads import refusal, said
from tests.scripted import Script, call, run


@pytest.mark.parametrize("chain", [False, True])
def test_a_steer_outlasts_a_wait_and_a_crash_and_is_delivered_once(deploy, chain):
    shop = Shop(call("refund", amount=1), call("lookup"))
    deployment = deploy(shop.agent(), policy=Rules(write="ask"), options={"chain": chain})
    client, waiting = deployment.client, run(deployment, "a")
    for input, id in (("Be kind.", "1"), ("Be kind.", "1"), ("And quick.", "2")):
        assert client.steer(waiting.run_id, input, id) == id
    assert client.wait(waiting.run_id).status == "suspended"
    deployment.crash_next("model")
    client.approve(waiting.run_id, waiting.approvals[0].signal)
    client.wait(waiting.run_id)

    assert said(shop.requests[-1]) == ["a", "refunded 1", "Be kind.", "And quick.", "order A"]
    assert client.steer(waiting.run_id, "Be kind.", "1") == "1"
    assert refusal(client.steer, waiting.run_id, "Too late.") == (409, "run_ended")


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_a_steer_that_comes_while_the_answer_is_written_gets_another_turn(deploy, chain, typed):
    def answer(text):
        return call("final_result", response=[text]) if typed else text

    script = Script(lambda sent: client.steer(started.run_id, "In French.") and answer("hello"), answer("bonjour"))
    deployment = deploy(script.agent(output_type=list[str] if typed else str), options={"chain": chain})
    client, started = deployment.client, deployment.client.start("support", "a")
    done = client.wait(started.run_id)

    assert (done.output, done.usage.requests) == (["bonjour"] if typed else "bonjour", 2)
    assert said(script.requests[-1])[-1] == "In French."


def test_a_steer_is_refused_once_the_answer_is_recorded_even_before_the_run_shows_as_ended(deploy):
    script = Script()
    deployment = deploy(script.agent())
    started = deployment.client.start("support", "a")
    while not script.requests:
        deployment.step()

    assert deployment.client.get(started.run_id).status == "running"
    assert refusal(deployment.client.steer, started.run_id, "Wait.") == (409, "run_ended")


def test_turns_that_steers_cause_count_toward_the_usage_limits(deploy):
    script = Script(*[lambda sent: client.steer(started.run_id, "More.") and "ok"] * 9)
    client = deploy(script.agent(), usage_limits=UsageLimits(request_limit=3)).client
    started = client.start("support", "a")

    assert (client.wait(started.run_id).stop, len(script.requests)) == ("usage_limit", 3)


def test_a_steer_that_no_request_carried_stays_on_the_thread(deploy):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=Rules(write="ask"))
    waiting = run(deployment, "a")
    deployment.client.steer(waiting.run_id, "Never mind.")
    deployment.client.cancel(waiting.run_id)
    run(deployment, "b", thread_id=waiting.thread_id)

    assert said(shop.requests[-1])[-2:] == ["Never mind.", "b"]
