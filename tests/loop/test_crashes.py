import asyncio

import pytest
from pydantic_ai import ModelHTTPError, ToolCallPart, ToolReturnPart

from outlast import Rules
from tests.loop.shop import Shop
from tests.scripted import Script, call, event_types, run, stored_results


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize(("step", "requests", "lookups"), [("model", 4, 1), ("tool", 3, 2)])
def test_a_crash_repeats_only_the_step_in_flight(deploy, chain, step, requests, lookups):
    shop = Shop(call("lookup"), call("refund", amount=1))
    deployment = deploy(shop.agent(), options={"chain": chain})
    deployment.crash_next(step)

    assert run(deployment).status == "completed"
    assert (len(shop.requests), shop.ran) == (requests, [("lookup", "A")] * lookups + [("refund", 1)])


@pytest.mark.parametrize(("metadata", "attempts"), [({}, 3), ({"at_most_once": True}, 1)])
def test_a_tool_that_keeps_crashing_ends_with_an_unknown_outcome(deploy, metadata, attempts):
    shop = Shop(call("refund", amount=1), metadata=metadata)
    deployment = deploy(shop.agent())
    for _ in range(5):
        deployment.crash_next("tool")

    assert run(deployment).status == "completed"
    assert (len(shop.keys), len(set(shop.keys))) == (attempts, 1)
    assert "outcome is unknown" in shop.results[0].content


def test_a_model_call_that_keeps_crashing_fails_the_run(deploy):
    script = Script()
    deployment = deploy(script.agent())
    for _ in range(9):
        deployment.crash_next("model")

    assert (run(deployment).failure.code, len(script.requests)) == ("worker_lost", 4)


def failing(*errors):
    errors = list(errors)

    def reply(messages):
        if errors:
            raise errors.pop(0)
        return "done"

    return reply


def test_a_turn_is_retried_on_a_timer_and_crashes_count_among_its_attempts(deploy):
    script = Script(failing(*[ModelHTTPError(503, "m")] * 9))
    deployment = deploy(script.agent(), outage_timeout=0)
    deployment.crash_next("model")
    started = deployment.client.start("support", "hi")

    deployment.advance(31)
    assert len(script.requests) == 2
    failure = deployment.client.wait(started.run_id).failure
    assert (failure.code, "503" in failure.message, len(script.requests)) == ("model_unavailable", True, 4)


def test_each_turn_has_attempts_of_its_own_and_a_retry_repeats_no_tool(deploy):
    errors = [ModelHTTPError(429, "m", headers={"retry-after": "7200"}), ConnectionError(), TimeoutError()]
    first = failing(*errors)
    shop = Shop(lambda sent: first(sent) and call("refund", amount=1), failing(*errors))

    assert (run(deploy(shop.agent())).output, shop.ran, len(shop.requests)) == ("done", [("refund", 1)], 8)


@pytest.mark.parametrize(("error", "code"), [(ModelHTTPError(400, "m"), "model_error"), (KeyError("x"), "agent_error")])
def test_other_errors_fail_the_run_at_once_and_keep_what_tools_did(deploy, error, code):
    shop = Shop(call("refund", amount=1), failing(error))
    deployment = deploy(shop.agent())
    done = run(deployment)

    assert (done.status, done.failure.code, len(shop.requests)) == ("failed", code, 2)
    assert [result["content"] for result in stored_results(deployment, done)] == ["refunded 1"]


def test_a_model_that_overruns_is_retried_and_a_tool_that_does_is_not(deploy):
    class Slow(Shop):
        async def respond(self, messages, info):
            reply = await super().respond(messages, info)
            return reply if len(self.requests) > 1 else await asyncio.Event().wait()

    shop = Slow(call("hang"))
    agent = shop.agent()

    @agent.tool_plain
    async def hang() -> None:
        shop.ran.append("hang")
        await asyncio.Event().wait()

    deployment = deploy(agent, settings={"model_timeout": 2, "tool_timeout": 1})
    done = run(deployment)

    assert (done.status, shop.ran) == ("completed", ["hang"])
    assert "turn_failed" in event_types(deployment, done)
    assert "tool_timeout" in shop.results[0].content


def test_a_run_cancelled_in_a_tool_can_be_continued_with_one_result_per_call(deploy):
    shop = Shop([call("refund", amount=1), call("cancel"), call("email")])
    agent = shop.agent()
    agent.tool_plain(name="cancel")(lambda: client.cancel(started.run_id).status)
    deployment = deploy(agent, policy=Rules(external="ask"), allow_history=True)
    client = deployment.client
    started = client.start("support", "hi")
    cancelled = client.wait(started.run_id)

    assert (cancelled.status, cancelled.approvals, len(shop.requests)) == ("cancelled", [], 1)
    assert client.cancel(started.run_id) == cancelled
    assert run(deployment, history=client.messages(started.run_id)).status == "completed"
    parts = [part for message in shop.requests[-1] for part in message.parts]
    calls, results = ([p.tool_call_id for p in parts if isinstance(p, kind)] for kind in (ToolCallPart, ToolReturnPart))
    assert calls == results
    assert [result.outcome for result in shop.results] == ["success", "success", "skipped"]
    assert shop.ran == [("refund", 1)]


def test_a_cancel_during_backoff_starts_no_further_step(deploy):
    script = Script(failing(ModelHTTPError(503, "m")))
    deployment = deploy(script.agent())
    started = deployment.client.start("support", "hi")
    deployment.drain()
    deployment.client.cancel(started.run_id)
    deployment.advance(3600)

    assert (deployment.client.get(started.run_id).status, len(script.requests)) == ("cancelled", 1)


def test_a_call_that_fails_after_a_lost_attempt_is_not_said_to_have_done_nothing(deploy):
    shop = Shop(call("refund", amount=1))

    def deps(run):
        if shop.ran and len(steps := shop.keys) == 1:
            steps.append("failed once")
            raise ValueError

    deployment = deploy(shop.agent(), deps=deps)
    deployment.crash_next("tool")
    [result] = stored_results(deployment, run(deployment))

    assert (shop.ran, result["outcome"]) == ([("refund", 1)], "failed")
    assert "An earlier attempt at this call was lost" in result["content"]


def test_a_write_does_not_start_once_the_run_is_cancelled(deploy):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), deps=lambda run: bool(shop.requests) and deployment.client.cancel(run.run_id))

    assert (run(deployment).status, shop.ran) == ("cancelled", [])
