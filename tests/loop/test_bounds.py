import pytest
from pydantic_ai import ModelMessagesTypeAdapter, ModelResponse, RequestUsage, TextPart, UsageLimits

from outlast import Deny, Rules
from tests.loop.shop import Shop
from tests.scripted import call, run, stored_results


def lookups(count):
    return [["Looking.", call("lookup", order=str(n))] for n in range(count)]


def stopped(deployment, **settings):
    """Its stop, and the kinds of its messages, which must read back."""
    done = run(deployment, **settings)
    assert done.status == "stopped"
    messages = ModelMessagesTypeAdapter.validate_python(deployment.client.messages(done.run_id))
    return done, [message.kind for message in messages]


def test_tools_asked_for_after_max_steps_do_not_run_and_their_turn_is_left_out(deploy):
    shop = Shop(*lookups(2), call("refund", amount=1))
    done, kinds = stopped(deploy(shop.agent(), policy=Rules(write="ask")), max_steps=2)

    assert (done.stop, done.output, done.rounds, done.usage.requests) == ("steps_exhausted", None, 2, 3)
    assert (len(shop.ran), done.approvals, kinds[-1], len(kinds)) == (2, [], "request", 5)


def test_an_answer_after_the_last_allowed_round_completes(deploy):
    assert run(deploy(Shop(*lookups(8)).agent())).stop == "completed"


def test_a_run_stops_once_its_usage_passes_the_token_cap(deploy):
    usage = RequestUsage(input_tokens=30, output_tokens=20)
    shop = Shop(*[ModelResponse([call("lookup", order=str(n))], usage=usage) for n in range(5)])
    done, kinds = stopped(deploy(shop.agent()), max_total_tokens=100)

    assert (done.stop, done.usage.input_tokens, len(shop.ran), len(kinds)) == ("tokens_exhausted", 90, 2, 5)


@pytest.mark.parametrize(("calls", "output", "last"), [([], "Half a", "response"), ([call("lookup")], None, "request")])
def test_a_turn_cut_off_at_the_output_cap_runs_no_call(deploy, calls, output, last):
    shop = Shop(ModelResponse([TextPart("Half a"), *calls], finish_reason="length"))
    done, kinds = stopped(deploy(shop.agent()))

    assert (done.stop, done.output, kinds[-1], shop.ran) == ("output_capped", output, last, [])


@pytest.mark.parametrize("limits", [UsageLimits(request_limit=2), UsageLimits(tool_calls_limit=2)])
def test_usage_limits_count_across_steps(deploy, limits):
    shop = Shop(*lookups(5))
    done, kinds = stopped(deploy(shop.agent(), usage_limits=limits))

    assert (done.stop, len(shop.ran), kinds[-1]) == ("usage_limit", 2, "request")


def test_a_request_over_the_cap_is_not_sent(deploy):
    shop = Shop()
    done, _ = stopped(deploy(shop.agent()), input="x" * 2000, max_request_bytes=1000)

    assert (done.stop, shop.requests) == ("transcript_full", [])


def test_no_call_runs_if_even_their_placeholders_would_not_fit(deploy):
    shop = Shop([call("refund", amount=n) for n in range(5)])
    deployment = deploy(shop.agent())
    done, _ = stopped(deployment, max_request_bytes=2000)

    assert (done.stop, shop.ran) == ("transcript_full", [])
    assert [result["outcome"] for result in stored_results(deployment, done)] == ["skipped"] * 5


def test_a_result_that_overflows_is_dropped_and_later_calls_are_skipped(deploy):
    shop = Shop(["Working.", call("refund", amount=1), call("large"), call("refund", amount=2)])
    agent = shop.agent()
    agent.tool_plain(name="large")(lambda: "x" * 5000)
    deployment = deploy(agent)
    done, _ = stopped(deployment, max_request_bytes=5000)

    assert (done.stop, done.output, shop.ran) == ("transcript_full", None, [("refund", 1)])
    results = stored_results(deployment, done)
    assert [result["outcome"] for result in results] == ["success", "failed", "skipped"]
    assert "max_request_bytes" in results[1]["content"]


def test_a_reply_over_the_cap_is_dropped_but_paid_for(deploy, caplog):
    done, kinds = stopped(deploy(Shop("word " * 500).agent(), settings={"max_result_bytes": 1000}))

    assert (done.stop, done.output, kinds) == ("reply_too_large", None, ["request"])
    assert done.usage.output_tokens >= 500
    assert "max_result_bytes" in caplog.text


def test_long_reasons_are_cut_before_a_reply_is_dropped(deploy):
    shop = Shop(call("lookup"))
    done = run(deploy(shop.agent(), policy=lambda call: Deny("é" * 900), settings={"max_result_bytes": 1000}))

    assert (done.stop, shop.results[0].content) == ("completed", "é" * 128)


def test_the_third_same_call_is_warned_and_the_fifth_ends_the_run(deploy):
    shop = Shop(*[call("refund", amount=1)] * 4, [call("refund", amount=1), call("email")])
    deployment = deploy(shop.agent())
    done, _ = stopped(deployment)

    assert (done.stop, shop.ran) == ("loop_detected", [("refund", 1)] * 5)
    assert ["Warning" in result.content for result in shop.results] == [False, False, True, True]
    assert stored_results(deployment, done)[-1]["outcome"] == "skipped"


def test_denied_calls_count_as_a_loop_too(deploy):
    done, _ = stopped(deploy(Shop(*[call("email")] * 8).agent(), policy=Rules(external="deny")))

    assert (done.stop, done.rounds) == ("loop_detected", 5)


def test_calls_far_apart_or_with_changing_results_are_no_loop(deploy):
    spaced = [[call("lookup"), *(call("lookup", order=f"{i}.{n}") for n in range(14))] for i in range(5)]
    shop = Shop(*spaced, [call("poll")] * 6)
    agent = shop.agent()
    agent.tool_plain(name="poll")(lambda: shop.ran.append("poll") or len(shop.ran))

    assert run(deploy(agent)).stop == "completed"
    assert not any("Warning" in str(result.content) for result in shop.results)


def test_the_guard_can_be_turned_off(deploy):
    assert run(deploy(Shop([call("lookup")] * 6).agent(), loop_guard=False)).stop == "completed"
