import json

import pytest
from pydantic_ai import ModelRetry, ToolCallPart

from outlast import ApiError, Harness, Rules
from tests.agents.bot import AGENT, Bot, book, fail, ops, remember, tell
from tests.mesh.team import ask, outcomes, peers
from tests.scripted import call, run, stored_results

REFUND = call("refund", "r", amount=1)


def evaluate(deployment, source, *candidates, **settings):
    job = deployment.client.wait(deployment.client.evaluate(source.run_id, *candidates, **settings).run_id)
    assert job.status == "completed", job.failure
    return job.output


def one(deployment, source, candidate=None, **settings):
    return evaluate(deployment, source, candidate or {}, **settings)["evaluations"][0]


def seen(requests):
    return [
        [(part.part_kind, getattr(part, "content", None)) for m in messages for part in m.parts]
        for messages in requests
    ]


def test_a_run_evaluated_with_its_own_model_sends_the_same_requests_and_no_tool_runs(lab):
    second = [REFUND, call("refund", amount=2), call("nothing"), call("lookup", order=7), ask(), book(), remember("b")]
    bot, delivered = (
        Bot(first=[[remember("a"), call("save_progress", notes="n")]], go=[call("lookup"), second], work=[call("jot")]),
        [],
    )
    profile = {
        "policy": Rules(write="ask"),
        "memory": True,
        "followups": True,
        "context_reset": True,
        "response_cache": True,
    }
    deployment = lab(bot, profile=profile | peers("helper") | {"deliver": delivered.append})
    client = deployment.client
    tell(deployment, "first")
    before = len(bot.requests)
    first, other = tell(deployment, "go").approvals
    client.send(AGENT, "steered", id="s", urgency="steer")
    client.edit(first.run_id, first.signal, {"amount": 5})
    client.reject(other.run_id, other.signal, "No.")
    tell(deployment)
    client.control(AGENT, "reset_memory")
    client.control(AGENT, "pause")
    deployment.drain()
    source, recorded, effects = client.get(first.run_id), bot.requests[before:], (len(bot.ran), len(delivered))

    reports = []
    for _ in range(2):
        before = len(bot.requests)
        reports.append(one(deployment, source))
        assert seen(bot.requests[before:]) == seen(recorded)
    assert (reports[0] == reports[1], reports[0]["first_divergence"], reports[0]["end_diverged"]) == (True, None, False)
    assert [(turn["agent"], turn["status"]) for turn in reports[0]["turns"]] == [
        (agent, "same") for agent in ("support", "support", "helper", "helper", "support")
    ]
    assert (reports[0]["stubbed"], reports[0]["usage"]["requests"], '"a"' in bot.infos[-1].instructions) == (0, 5, True)
    deployment.advance(3600)
    assert ((len(bot.ran), len(delivered)), tell(deployment).memory, client.get(source.run_id)) == (effects, {}, source)


def test_a_candidate_diverges_where_its_calls_do_and_gets_stubs_and_no_approval(lab):
    bot = Bot(hello=[call("lookup"), REFUND])
    other = Bot(
        hello=[["Hmm.", ToolCallPart("lookup", "{}")], [call("refund", "r", amount=9), call("email")], "Other."]
    )
    deployment = lab(bot, profile={"policy": Rules(write="ask")}, other=other)
    waiting = run(deployment)
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    source = deployment.client.wait(waiting.run_id)
    for step in ("plan", "model", "tool"):
        deployment.crash_next(step)
    report = evaluate(deployment, source, {}, {"model": "other"})
    found = report["evaluations"][1]
    assert [(turn["status"], turn["differs"]) for turn in found["turns"]] == [
        ("reworded", ["text"]),
        ("diverged", ["calls", "arguments", "decisions"]),
        ("reworded", ["text"]),
    ]
    assert (found["first_divergence"], found["replayed"], found["stubbed"]) == ({"agent": "support", "turn": 1}, 1, 1)
    assert [(r.tool_call_id[:5] == "eval_", r.outcome) for r in other.results] == [
        (False, "success"),
        (True, "denied"),
        (True, "failed"),
    ]
    assert (report["diff"]["first_divergence"], len(bot.ran), other.ran) == (found["first_divergence"], 2, [])


def test_a_model_can_be_chosen_for_one_agent_and_a_batch_is_replayed(lab):
    bot = Bot(
        hello=[[ask(task="a"), ask(task="b")], ask(), call("email")], a=[call("read_inbox")], b=[call("read_crm")]
    )
    profile = peers("helper") | {"parallel_children": 2, "flow_rules": "rule_of_two", "approval_timeout": 1}
    deployment = lab(bot, profile=profile, big=(big := Bot(**bot.replies)), small=(small := Bot(work=["Short."])))
    source = run(deployment)
    deployment.advance(2)
    found = one(deployment, source, {"model": "big", "models": {"helper": "small"}})
    assert (big.heard, small.heard, found["first_divergence"]) == (["hello"], ["work"], None)
    assert [(turn["agent"], turn["turn"]) for turn in found["turns"] if turn["status"] != "same"] == [("helper", 0)]


def test_turns_are_capped_and_a_step_that_failed_the_source_fails_again(outlast_deploy):
    def flaky() -> str:
        runs.append(1)
        raise ModelRetry("Again.")

    runs, endless = [], Bot(hello=[call("lookup", order=str(n)) for n in range(20)])
    (harness := Harness(models={"endless": endless.agent().model})).add(
        Bot(hello=[call("flaky")] * 2).agent(tools=[flaky]), max_steps=99
    )
    deployment = outlast_deploy(harness)
    source = run(deployment)
    again = one(deployment, source, scorer={"id": "exact_match", "target": "x"})
    assert (source.status, again["end_diverged"], again["error"], len(runs)) == (
        "failed",
        False,
        source.failure.message,
        2,
    )
    assert (again["recorded_verdict"], again["candidate_verdict"]) == (None, None)
    for settings, turns in (({}, 10), ({"max_turns": 3}, 3)):
        capped = one(deployment, source, {"model": "endless"}, **settings)
        assert (capped["turn_cap_reached"], capped["end_diverged"], len(capped["turns"])) == (True, True, turns)


def test_a_scorer_gives_both_verdicts_and_its_error_names_its_side(lab):
    def scorer(attempt):
        order.append(attempt.answer)
        return fail(None) if attempt.answer == "Broken." else {"score": len(attempt.answer)}

    order = []
    deployment = lab(Bot(), scorer, short=Bot(hello=["Hi."]), broken=Bot(hello=["Broken."]))
    short, broken = evaluate(deployment, run(deployment), {"model": "short"}, {"model": "broken"}, scorer="mine")[
        "evaluations"
    ]
    assert (order[0], short["recorded_verdict"], short["candidate_verdict"]) == (
        "re: hello",
        {"score": 9},
        {"score": 3},
    )
    assert (broken["scorer_error"]["side"], broken["output"], broken["candidate_verdict"]) == (
        "candidate",
        "Broken.",
        None,
    )


def test_a_scorer_that_fails_on_the_source_still_scores_the_candidate(lab):
    deployment = lab(
        Bot(), lambda attempt: {"score": 1} if attempt.answer == "Hi." else fail(None), short=Bot(hello=["Hi."])
    )
    found = one(deployment, run(deployment), {"model": "short"}, scorer="mine")
    assert (found["scorer_error"]["side"], found["recorded_verdict"], found["candidate_verdict"]) == (
        "recorded",
        None,
        {"score": 1},
    )


def test_a_bad_source_or_candidate_starts_nothing(lab):
    deployment = lab(Bot(wait=[REFUND]), profile={"policy": Rules(write="ask")}, other=Bot())
    client = deployment.client
    good, waiting, job = run(deployment, max_steps=2), run(deployment, "wait"), run(deployment, draws=1)
    cancelled, erased = client.cancel(run(deployment, "wait").run_id), client.erase_run(run(deployment).run_id)
    before = len(ops(deployment))
    for source, candidates, code in [
        (waiting, [{}], "source_in_flight"),
        (cancelled, [{}], "source_unreplayable"),
        (job, [{}], "not_an_agent_run"),
        (erased, [{}], "run_not_found"),
        (good, [{}, {"overlay": {"bounds": {"max_steps": 3}}}], "invalid_overlay"),
        (good, [{"overlay": {"model": "other"}}], "invalid_overlay"),
        (good, [{"model": "gone"}], "unknown_model"),
        (good, [{}, {}], "identical_candidates"),
    ]:
        with pytest.raises(ApiError) as refusal:
            client.evaluate(source.run_id, *candidates, seed=1)
        assert refusal.value.code == code
    assert len(ops(deployment)) == before
    assert one(deployment, good, {"overlay": {"model": "other"}}, ceilings={"models": ["other"]})["stop"] == "completed"


def test_a_pool_hides_who_made_what_whatever_the_order(lab):
    deployment = lab(Bot(), acme=Bot(hello=["I am ACME, or function:respond:."]), zenith=Bot(hello=[fail]))
    source, candidates = run(deployment), [{"model": "acme"}, {"model": "zenith"}, {"overlay": {"system": "x"}}]
    pool, backwards = (evaluate(deployment, source, *order, seed=7) for order in (candidates, candidates[::-1]))
    shown = json.dumps([pool["pool"], pool["text"]])
    assert (
        pool == backwards,
        pool["pool"].keys() == pool["key"].keys(),
        "I am [redacted], or [redacted]." in shown,
    ) == (True,) * 3
    assert not [word for word in ("ACME", "zenith", "cost", *pool["key"].values()) if word in shown]
    assert not pool["key"].keys() & evaluate(deployment, source, *candidates, seed=8)["key"].keys()


def test_a_pool_hides_a_models_name_in_the_keys_of_its_arguments_but_keeps_its_own_keys(lab):
    deployment = lab(Bot(), agent=Bot(), acme=Bot(hello=[call("lookup", acme=1, agent=2)]))
    [entry] = evaluate(deployment, run(deployment), {"model": "acme"}, seed=1)["pool"].values()
    assert entry["turns"][0]["after"]["arguments"] == [[["[redacted]", 1], ["[redacted]", 2]]]
    assert entry["first_divergence"] == {"agent": "support", "turn": 0}


def test_a_probe_runs_only_the_allowed_tools_and_leaves_nothing_behind(lab):
    calls = [call("lookup"), call("jot"), call("email"), remember("x"), book(), REFUND, ask()]
    bot, delivered = Bot(go=[calls], work=[[call("email"), call("lookup", order="B")]]), []
    profile = {
        "memory": True,
        "followups": True,
        "deliver": delivered.append,
        "policy": Rules(write="ask"),
        "approval_timeout": 1,
    }
    deployment = lab(bot, profile=profile | peers("helper"))
    client, source = deployment.client, tell(deployment, "go").run_id
    deployment.advance(2)
    client.control(AGENT, "pause")
    client.control(AGENT, "reset_memory")
    with pytest.raises(ApiError, match="leave out `write`"):
        client.probe(source, {}, effects=["write"])
    client.set_policy("support", "refine", probe_effects=["read_only", "internal", "write"])
    bot.ran.clear()
    deployment.crash_next("setup")
    probe = client.wait(client.probe(source, {"guardrails": "Try."}).run_id)
    deployment.advance(3600)
    assert (probe.status, bot.ran, "Try." in bot.infos[-1].instructions) == (
        "completed",
        [("lookup", "A"), ("jot",), ("lookup", "B")],
        True,
    )
    assert outcomes(deployment, probe) == ["success"] * 2 + ["denied"] * 4 + ["success"]
    assert stored_results(deployment, probe)[2]["content"].startswith("probe_effect_refused")
    assert (len(delivered), tell(deployment).memory, len(list(client.ledger(run_id=probe.run_id)))) == (1, {}, 4)


def test_erasing_a_source_erases_what_holds_it_as_evidence(lab):
    deployment = lab(Bot())
    source, other = run(deployment), run(deployment)
    evaluate(deployment, source)
    deployment.client.probe(source.run_id, {})
    assert deployment.client.erase_run(source.run_id).runs_deleted == 4
    assert [each.run_id for each in ops(deployment)] == [other.run_id]
