import asyncio
import json
import math
from contextlib import suppress

import pytest
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.exceptions import ModelHTTPError

from outlast import ApiError, Judge
from tests.agents.bot import Bot, fail, ops, remember
from tests.api.test_access import client_with
from tests.mesh.team import ask, outcomes, peers, results
from tests.scripted import Script, call, run

JUDGED = {"id": "judged", "model": "judge"}


class Drawer(Bot):
    """Its answer is its seed, which is its draw's number."""

    def __init__(self, *before):
        super().__init__(hello=[*before, lambda messages: str(self.infos[-1].model_settings["seed"])])


def judge(reply='{"score": 0.5}'):
    return Script(ModelResponse([TextPart(reply)], usage=RequestUsage(input_tokens=2, output_tokens=1)))


def near_three(attempt):
    return {"reject": "even"} if int(attempt.answer) % 2 == 0 else {"score": -abs(int(attempt.answer) - 3) * 1.0}


def sample(deployment, strategy="best_of_n", draws=5, **settings):
    return deployment.client.wait(deployment.client.sample("support", "hello", strategy, draws, **settings).run_id)


def waves(deployment, job):
    """The letters of the children in each."""
    events = deployment.client.events(job.run_id)
    return "".join(
        " " if e.type == "planned" else e.child[0] if e.type == "child_started" else "" for e in events
    ).split()


def test_best_of_n_draws_in_waves_scores_each_once_and_totals_the_ledger(sampler):
    bot, seen = Drawer(call("lookup")), []
    deployment = sampler(
        bot, {"near": lambda attempt: seen.append(attempt) or near_three(attempt)}, response_cache=True
    )
    for step in ("plan", "setup", "model", "tool", "plan"):
        deployment.crash_next(step)
    job = sample(deployment, scorer="near", concurrency=3)
    report = job.output
    assert (report["outcome"], report["selected"]["output"], report["stopped"]) == ("selected", "3", "completed")
    assert (math.copysign(1, report["selected"]["verdict"]["score"]), report["attempts"]) == (1, 5)
    assert [draw["run_id"] for draw in report["draws"]] == [f"{job.run_id}:s{n}" for n in range(1, 6)]
    assert (waves(deployment, job), len(seen)) == (["sss", "ccc", "ss", "cc"], 5)
    assert (seen[0].input, seen[0].tool_results) == (
        "hello",
        [{"tool": "lookup", "outcome": "success", "content": "order A"}],
    )
    deployment.advance(60)
    [total] = deployment.client.usage([], run_id=job.run_id)
    assert report["usage"] == total.model_dump(include={*report["usage"]})
    assert sum(draw["usage"]["requests"] for draw in report["draws"]) == total.requests == 11


def test_a_report_counts_the_request_of_a_cancelled_draw_as_the_ledger_does(sampler):
    def cancel_this_draw(messages):
        deployment.client.cancel(messages[-1].run_id)
        return "too late"

    deployment = sampler(Bot(hello=[cancel_this_draw]))
    job = sample(deployment, draws=1)
    [total] = deployment.client.usage([], run_id=job.run_id)
    assert job.output["usage"] == total.model_dump(include={*job.output["usage"]})
    assert (total.requests, total.estimated) == (1, 0)


@pytest.mark.parametrize(("threshold", "attempts", "stopped"), [(0, 3, "accepted"), (1, 5, "completed")])
def test_rejection_sampling_stops_at_the_first_draw_that_is_good_enough(sampler, threshold, attempts, stopped):
    report = sample(sampler(Drawer(), {"near": near_three}), "rejection", scorer="near", threshold=threshold).output
    assert (report["attempts"], report["stopped"]) == (attempts, stopped)
    assert report["outcome"] == ("selected" if stopped == "accepted" else "no_accepted_draw")


def test_draws_and_judges_share_one_budget_of_tokens(sampler):
    deployment = sampler(Drawer(), {"judged": Judge("Good?")}, judge(), max_total_tokens=1000)
    job = sample(deployment, draws=8, scorer=JUDGED, concurrency=3, max_total_tokens=41)
    caps = [next(deployment.client.events(d["run_id"])).limits["max_total_tokens"] for d in job.output["draws"]]
    assert (caps, job.output["stopped"], job.output["selected"]["draw"]) == ([14, 14, 13, 1, 1], "budget_exceeded", 1)
    assert job.output["draws"][0]["usage"] == {"requests": 2, "input_tokens": 9, "output_tokens": 4}


@pytest.mark.parametrize("verdict", [{"score": math.nan}, {"score": 1, "reject": "x"}, None, "raise"])
def test_a_failed_score_rejects_its_draw_and_starts_no_more(sampler, verdict):
    def scorer(attempt):
        tries.append(attempt.answer)
        return {"score": 1} if attempt.answer == "1" else fail(None) if verdict == "raise" else verdict

    tries = []
    job = sample(sampler(Drawer(), {"odd": scorer}), scorer="odd", concurrency=2)
    assert (job.status, job.output["stopped"], job.output["selected"]["draw"], tries) == (
        "completed",
        "score_failed",
        1,
        ["1", "2"],
    )
    assert "ValueError" in job.output["draws"][1]["verdict"]["reject"]


def test_a_score_that_times_out_is_retried_and_its_paid_calls_are_in_the_ledger(sampler):
    async def slow(attempt):
        await attempt.ask("Well?")
        if len(model.requests) == 1:
            await asyncio.Event().wait()
        return {"reject": "é" * 3000}

    deployment = sampler(Drawer(), {"judged": slow}, model := judge(), settings={"score_timeout": 0.5})
    job = sample(deployment, draws=1, scorer=JUDGED)
    assert job.output["draws"][0]["verdict"] == {"reject": "é" * 2048}
    assert [row.status for row in deployment.client.ledger(run_id=f"{job.run_id}:c1")] == ["ok", "ok"]


@pytest.mark.parametrize(("how", "stopped"), [("budget", "budget_exceeded"), ("own model", "score_failed")])
def test_a_refused_judge_call_fails_the_score_even_if_it_is_swallowed(sampler, how, stopped):
    async def sly(attempt):
        with suppress(Exception):
            await (attempt.ask("x" * 50_000) if how == "budget" else Agent(model.agent().model).run("x"))
        return {"score": 1}

    deployment = sampler(Drawer(), {"judged": sly}, model := judge())
    deployment.client.set_budget("run", tokens=20_000)
    report = sample(deployment, scorer=JUDGED, concurrency=1).output
    assert (report["stopped"], report["outcome"], report["attempts"], model.requests) == (
        stopped,
        "no_accepted_draw",
        1,
        [],
    )


def test_a_judges_second_call_is_checked_against_what_its_first_cost(sampler):
    async def twice(attempt):
        return {"reject": await attempt.ask("One?") + await attempt.ask("Two?")}

    model = Script(ModelResponse([TextPart("No.")], usage=RequestUsage(input_tokens=19_990)))
    deployment = sampler(Drawer(), {"judged": twice}, model)
    deployment.client.set_budget("run", tokens=20_000)
    job = sample(deployment, draws=1, scorer=JUDGED)
    assert (job.output["stopped"], len(model.requests)) == ("budget_exceeded", 1)
    assert job.output["usage"]["input_tokens"] == 19_997


def test_a_judges_call_that_passes_the_model_timeout_is_tried_again(sampler):
    async def hang_once(messages):
        if len(model.requests) == 1:
            await asyncio.Event().wait()
        return '{"score": 1}'

    async def judged(attempt):
        return json.loads(await attempt.ask("Well?"))

    model = Bot(**{"Well?": [hang_once]})
    deployment = sampler(Drawer(), {"judged": judged}, model, settings={"model_timeout": 1})
    assert sample(deployment, draws=1, scorer=JUDGED).output["selected"]["verdict"] == {"score": 1}


def test_a_scorer_that_was_admitted_with_no_model_can_call_none(sampler):
    deployment = sampler(Drawer(), {"asks": lambda attempt: attempt.ask("Well?")})
    job = sample(deployment, draws=1, scorer="asks")
    assert (job.output["stopped"], job.output["usage"]["requests"]) == ("score_failed", 1)
    assert "no judge model" in job.output["draws"][0]["verdict"]["reject"]


def test_what_a_scorer_sees_of_a_result_and_says_in_an_error_are_cut(sampler):
    def scorer(attempt):
        seen.extend(result["content"] for result in attempt.tool_results)
        raise ValueError("界" * 9000)

    bot, seen = Drawer(call("lookup", order="é" * 9000)), []
    deployment = sampler(bot, {"loud": scorer}, settings={"tool_output_limit": 0})
    reason = sample(deployment, draws=1, scorer="loud").output["draws"][0]["verdict"]["reject"]
    assert ([len(text.encode()) for text in seen], 4093 < len(reason.encode()) <= 4096) == ([16 * 1024], True)


def test_a_draw_and_its_delegates_have_only_the_allowed_effects_and_keep_nothing(sampler):
    calls = [call("refund", amount=1), remember("x"), call("lookup"), ask(), ask("far")]
    bot, delivered = Bot(hello=[calls], work=[call("email")]), []
    lasting = {"memory": True, "followups": True, "context_reset": True, "sandbox": True, "deliver": delivered.append}
    deployment = sampler(bot, **peers("helper", "far"), **lasting)
    draw = deployment.client.get(sample(deployment, draws=1).output["draws"][0]["run_id"])
    deployment.drain()
    assert (bot.ran, delivered, outcomes(deployment, draw)[0]) == ([("lookup", "A")], [], "denied")
    assert not bot.tools & {"memory", "schedule_followup", "save_progress", "run_python"}
    assert (results(deployment, draw)[1]["verdict"], {info.model_settings["seed"] for info in bot.infos}) == (
        "peer_unavailable",
        {1},
    )
    assert deployment.client.wait(deployment.client.fork(draw.run_id, "work").run_id).status == "completed"
    assert len(bot.ran) == 1


def test_a_plain_batch_gives_each_draw_the_whole_task_and_a_key_of_its_own(deploy):
    bot = Drawer(call("refund", amount=1))
    deployment = deploy(bot.agent())
    job = run(deployment, draws=3, max_total_tokens=20)
    assert (job.purpose, job.output["outcome"], len(set(bot.keys))) == ("sample", "unscored", 3)
    assert [(draw["stop"], draw["output"]) for draw in job.output["draws"]] == [("completed", n) for n in "123"]
    with pytest.raises(ApiError, match="no conversation"):
        deployment.client.fork(job.run_id, "hi")


def test_each_draw_of_a_batch_keeps_to_the_callers_mandate(deploy):
    deployment = deploy((bot := Drawer([call("refund", amount=1), call("lookup")])).agent())
    deployment.crash_next("setup")
    run(deployment, draws=2, mandate={"tools": ["lookup"]})
    assert bot.ran == [("lookup", "A")] * 2


def test_each_draw_of_a_batch_makes_its_own_input(deploy):
    deployment = deploy((bot := Bot()).agent(), input_factory=lambda run, deps: f"{run.context['order']} {run.draw}")
    run(deployment, None, draws=2, context={"order": "A"})
    assert bot.heard == ["A 1", "A 2"]


@pytest.mark.parametrize("name", ["delegate", "save_progress"])
def test_an_apps_tool_gains_nothing_from_the_name_of_one_of_ours(sampler, name):
    bot = Bot(hello=[call(name)])
    agent = bot.agent()
    agent.tool_plain(name=name)(lambda: bot.ran.append(name))
    bot.agent = lambda kind="support": agent if kind == "support" else Bot().agent(kind)
    deployment = sampler(bot)
    sample(deployment, draws=1)
    run(deployment, mandate={"tools": []})
    assert bot.ran == []


def test_no_draw_follows_one_that_a_budget_stopped(sampler):
    report = sample(sampler(Drawer(), budget_tokens=1), concurrency=1).output
    assert (report["stopped"], [draw["stop"] for draw in report["draws"]]) == ("budget_exceeded", ["budget_exceeded"])


def test_a_scorer_is_the_last_of_its_id_and_a_repeated_key_starts_one_job(sampler):
    client = sampler(Drawer(), {"exact_match": near_three}).client
    [job] = {
        client.sample("support", "hello", "best_of_n", 3, scorer="exact_match", idempotency_key="k").run_id
        for _ in "ab"
    }
    assert client.wait(job).output["selected"]["output"] == "3"


@pytest.mark.parametrize(("recovery", "code"), [(False, "model_unavailable"), (True, "model_recovery_exhausted")])
def test_an_unscored_run_fails_with_its_infrastructure_and_a_scored_one_rejects_the_draw(sampler, recovery, code):
    def down(messages):
        raise ModelHTTPError(503, "model")

    deployment = sampler(Bot(hello=[down]), model_recovery=recovery, outage_timeout=0)
    assert sample(deployment, draws=1).failure.code == code
    [draw] = sample(deployment, draws=1, scorer={"id": "exact_match", "target": "x"}).output["draws"]
    assert draw["verdict"] == {"reject": "The draw stopped as failed."}


def test_admission_names_the_first_check_that_fails_and_starts_nothing(sampler):
    deployment = sampler(Drawer(), {"judged": Judge("?")}, judge())
    client = deployment.client
    client.set_policy(
        "support", "sampling", strategies=["best_of_n"], max_draws=2, scorers={"only": ["judged", "gone"]}
    )
    body = {
        "kind": "No!",
        "input": "hi",
        "strategy": "rejection",
        "draws": 0,
        "concurrency": 2,
        "scorer": "exact_match",
        "threshold": 1,
    }
    for code, fix in {
        "invalid_kind": {"kind": "none"},
        "unknown_kind": {"kind": "support"},
        "strategy_not_allowed": {"strategy": "best_of_n", "threshold": None},
        "no_draws": {"draws": 3},
        "too_many_draws": {"draws": 2},
        "too_many_concurrent_draws": {"concurrency": 1},
        "scorer_not_allowed": {"scorer": JUDGED},
        "judge_model_not_allowed": {"scorer": "gone"},
        "unknown_scorer": {},
    }.items():
        with pytest.raises(ApiError, match=rf"sampling refused \({code}\)"):
            client.sample(**body)
        body |= fix
    assert ops(deployment) == []


def test_only_an_operator_changes_a_policy_and_a_run_reads_it_once(sampler, sql):
    deployment = sampler(Drawer())
    client, started = deployment.client, deployment.client.sample("support", "hello", "best_of_n", 2)
    for attempt, cause in [
        (lambda: client_with(deployment, "approver", None).reset_policy("support", "sampling"), "role `operator`"),
        (lambda: client.set_policy("support", "sampling", max_draws=257), "max_draws"),
        (lambda: client.set_policy("support", "sampling", max_drawz=1), "max_drawz"),
        (lambda: client.start("support", "hi", sampling_policy={}), "sampling_policy"),
        (lambda: client.send("support/a", "hi", max_draws=9), "max_draws"),
        (lambda: client.sample("support", "hi", "best_of_n", 1, draw_effects=["write"]), "draw_effects"),
        (lambda: client.store_overlay("support", {"auto_adopt": {}}), "auto_adopt"),
        (lambda: client.refine("support", [started.run_id], ceilings={}), "ceilings"),
    ]:
        with pytest.raises(ApiError, match=cause):
            attempt()
    policy = client.set_policy("support", "sampling", max_draws=3)
    assert (policy.policy["strategies"], policy.revision, client.wait(started.run_id).output["attempts"]) == ([], 2, 2)
    assert (policy.history[0].by, policy.history[0].details["old"]["max_draws"]) == ("first", 8)

    sql("""UPDATE outlast.policies SET body = '{"max_draws": 0}'""")
    with pytest.raises(ApiError, match="cannot be read"):
        sample(deployment)
    assert client.reset_policy("support", "sampling").policy["max_draws"] == 1


def test_the_audit_lists_a_setting_that_goes_back_to_its_default(deploy):
    client = deploy(Bot().agent()).client
    client.set_policy("support", "sampling", scorers={"only": ["brief"]})
    [change] = client.reset_policy("support", "sampling").history[0].details["changes"]
    assert (change["key"], change["from"], change["to"]) == ("scorers.only", ["brief"], None)
