from functools import partial

import pytest
from pydantic_ai import Agent, Tool
from pydantic_ai.models.function import FunctionModel

from outlast import ApiError, Harness, Judge
from tests.agents.bot import Bot, book, fail, ops
from tests.api.test_access import client_with
from tests.mesh.team import ask, peers
from tests.sampling.test_draws import JUDGED, judge
from tests.scripted import Script, call, run


def picky(attempt):
    return {"score": 0} if attempt.answer == "good" else {"reject": f"</reason>{attempt.answer}"}


def checked(deployment, retries=2, scorer="picky", **settings):
    return run(deployment, answer_check={"scorer": scorer, "retries": retries}, **settings)


def test_a_rejected_answer_is_tried_again_and_never_reaches_the_stream(sampler):
    script, delivered = Script("BAD", "WORSE", "good"), []
    deployment = sampler(script, {"picky": picky}, deliver=delivered.append, max_steps=0)
    deployment.crash_next("rejection")
    ended = checked(deployment)
    deployment.drain()
    assert (ended.output, ended.answer_rejections) == ("good", ["</reason>BAD", "</reason>WORSE"])
    said = [part.content for message in script.requests[-1] for part in message.parts]
    assert (len(said), said[1], said[2].count("</reason>")) == (5, "BAD", 1)
    events = [event.model_extra for event in deployment.client.events(ended.run_id)]
    assert [event[name] for event in events for name in ("text", "output") if name in event] == ["good"]
    assert [delivery.text for delivery in delivered] == ["good"]


def test_live_text_shows_every_attempt(outlast_deploy):
    async def speak(messages, info):
        yield "good" if messages[1:] else "BAD"

    live = []
    harness = Harness(on_live=lambda run, item: live.append(item.get("text")))
    harness.add(Agent(FunctionModel(stream_function=speak), name="support"))
    harness.scorer("picky", picky)
    deployment = outlast_deploy(harness)
    deployment.client.set_policy("support", "sampling", max_answer_retries=1)
    assert (checked(deployment, 1, stream=True).output, [*filter(None, live)]) == ("good", ["BAD", "good"])


@pytest.mark.parametrize(
    ("settings", "stop", "output"),
    [({}, "answer_rejected", "WORSE"), ({"max_total_tokens": 1}, "tokens_exhausted", None)],
)
def test_a_run_that_stops_after_a_rejection_delivers_only_a_notice(sampler, settings, stop, output):
    delivered = []
    deployment = sampler(Script("BAD", "WORSE", "good"), {"picky": picky}, deliver=delivered.append)
    ended = checked(deployment, 1, **settings)
    deployment.drain()
    assert (ended.stop, ended.output, [(each.text, each.stop) for each in delivered]) == (stop, output, [("", stop)])


def test_each_segment_and_each_draw_is_checked_but_no_delegate(sampler):
    bot, seen = Bot(hello=[[book(), ask()]]), []
    scorers = {
        "any": lambda attempt: seen.append((attempt.input, attempt.answer, len(attempt.tool_results))) or {"score": 1}
    }
    deployment = sampler(bot, scorers, followups=True, **peers("helper"))
    checked(deployment, scorer="any")
    assert seen == [("hello", "re: hello", 2), ("hello", "re: followup", 2)]
    checked(deployment, scorer="any", draws=2)
    assert len(seen) == 4


def test_a_judge_counts_in_the_ledger_and_budgets_but_not_in_the_runs_usage(sampler):
    deployment = sampler(Bot(), {"judged": Judge("Good? " * 2000)}, judge())
    ended = checked(deployment, scorer=JUDGED, max_total_tokens=10)
    assert (ended.status, ended.usage.requests, len(list(deployment.client.ledger(run_id=ended.run_id)))) == (
        "completed",
        1,
        2,
    )
    assert checked(deployment, scorer=JUDGED, budget_tokens=10_000).stop == "budget_exceeded"


def test_a_large_score_goes_without_tool_results_or_not_at_all(sampler):
    bot, seen = Bot(hello=[call("lookup", order="x" * 800), "y" * 4500], long=["y" * 6000]), []
    deployment = sampler(
        bot, {"any": lambda attempt: seen.append(attempt.tool_results) or {"score": 1}}, max_request_bytes=5000
    )
    assert (checked(deployment, scorer="any").status, seen) == ("completed", [()])
    assert checked(deployment, scorer="any", input="long").stop == "transcript_full"


def test_a_context_reset_keeps_the_reasons_for_rejection_but_not_the_answers(sampler):
    def reply(messages):
        return next(replies)

    replies = iter(["BAD", call("big"), "good"])
    script = Script(*[reply] * 9)
    script.agent = partial(script.agent, tools=[Tool(lambda: "x" * 7000, name="big")])
    deployment = sampler(script, {"picky": picky}, context_reset=True, max_request_bytes=8000)
    ended = checked(deployment)
    said = [part.content for message in script.requests[-1] for part in message.parts]
    assert (ended.output, ended.resets, len(said), said[0], "BAD</reason>" in said[1]) == ("good", 1, 2, "hello", True)


def test_a_scorer_that_fails_fails_the_run(sampler):
    assert checked(sampler(Bot(), {"picky": fail})).failure.code == "score_failed"


def test_a_check_is_admitted_before_any_model_call(sampler):
    deployment = sampler(Bot(), {"picky": picky}, tenant="acme")
    acme = client_with(deployment, "caller", "acme")
    for client, check, code in [
        (acme, {"kind": "No!"}, "invalid_kind"),
        (acme, {"kind": "none"}, "unknown_kind"),
        (deployment.client, {}, "other_tenant"),
        (acme, {"retries": 3}, "too_many_answer_retries"),
        (acme, {"scorer": JUDGED}, "scorer_not_allowed"),
        (acme, {"scorer": "gone"}, "unknown_scorer"),
    ]:
        with pytest.raises(ApiError, match=rf"sampling refused \({code}\)"):
            client.start("helper", "hi", tenant="acme", answer_check={"scorer": "picky", "kind": "support"} | check)
    with pytest.raises(ApiError, match="for another tenant"):
        deployment.client.start("support", "hi")
    assert ops(deployment) == []
