"""Sources of every sort: delegates, draws, follow-ups, and runs that had an overlay or met a bound."""

import pytest

from outlast import ApiError, Harness, Rules
from tests.agents.bot import Bot, book
from tests.mesh.team import ask, peers
from tests.refine.test_evaluation import one
from tests.refine.test_overlays import activate
from tests.scripted import call, run


def divergence(found):
    return found["first_divergence"], found["end_diverged"]


def child_of(deployment, parent, name):
    return deployment.client.get(f"{parent.run_id}:{name}")


def test_a_probe_of_a_delegate_keeps_the_policies_above_it(lab):
    bot = Bot(hello=[ask()], work=[call("lookup")])
    deployment = lab(bot, profile=peers("helper") | {"policy": Rules(tools={"lookup": "deny"})})
    child = child_of(deployment, run(deployment), "d1")
    assert bot.ran == []
    deployment.client.wait(deployment.client.probe(child.run_id, {}).run_id)
    assert bot.ran == []


def test_a_delegate_evaluated_alone_does_not_diverge(lab):
    bot = Bot(hello=[ask()], work=[call("lookup")])
    deployment = lab(bot, profile=peers("helper") | {"policy": Rules(tools={"lookup": "deny"})})
    assert divergence(one(deployment, child_of(deployment, run(deployment), "d1"))) == (None, False)


def test_a_draw_that_was_refused_a_write_does_not_diverge(lab):
    deployment = lab(Bot(hello=[call("refund", amount=1)]))
    client = deployment.client
    client.set_policy("support", "sampling", strategies=["best_of_n"])
    job = client.wait(client.sample("support", "hello", "best_of_n", 1).run_id)
    assert divergence(one(deployment, child_of(deployment, job, "s1"))) == (None, False)


def test_a_source_whose_answers_were_all_rejected_does_not_diverge(lab):
    deployment = lab(Bot(), lambda attempt: {"reject": "No."})
    source = run(deployment, answer_check={"scorer": "mine", "retries": 0})
    assert source.stop == "answer_rejected"
    assert divergence(one(deployment, source)) == (None, False)


def test_a_source_whose_result_overflowed_does_not_diverge(outlast_deploy):
    def big() -> str:
        return "x" * 9000

    (harness := Harness()).add(Bot(hello=[call("big")]).agent(tools=[big]), max_request_bytes=8000)
    deployment = outlast_deploy(harness)
    source = run(deployment)
    assert source.stop == "transcript_full"
    assert divergence(one(deployment, source)) == (None, False)


def test_the_recorded_verdict_is_of_the_segment_that_is_rerun(lab):
    deployment = lab(Bot(hello=[book(), "Soon."]), lambda attempt: {"score": len(attempt.text)}, {"followups": True})
    source = run(deployment)
    deployment.advance(3600)
    found = one(deployment, source, scorer="mine")
    assert found["recorded_verdict"] == found["candidate_verdict"]


def test_an_evaluation_loads_the_candidates_skill(lab):
    def skills(body):
        return [{"name": "refunds", "summary": "How.", "body": body}]

    bot = Bot(hello=[call("load_skill", name="refunds")])
    deployment = lab(bot, profile={"skills": skills("Old.")})
    source = run(deployment)
    assert "Old." in bot.result
    found = one(deployment, source, {"overlay": {"skills": skills("New.")}})
    assert found["stubbed"] or "New." in bot.result


def test_a_candidate_overlay_replaces_the_whole_of_the_sources(lab):
    deployment = lab(Bot(hello=[call("refund", amount=1)]), other=(other := Bot(hello=[call("lookup")] * 2)))
    deployment.client.set_policy("support", "refine", ceilings={"models": ["other"]})
    activate(deployment.client, {"model": "other", "bounds": {"max_steps": 1}})
    source = run(deployment)
    other.heard.clear()
    found = one(deployment, source, {"overlay": {"guardrails": "Only this."}})
    assert (other.heard, found["stop"]) == ([], "completed")


def test_an_empty_candidate_uses_the_deployed_route(outlast_deploy):
    def harness(route):
        made = Harness(models={"old": old.agent().model, "new": new.agent().model})
        made.add(Bot().agent(), route=route)
        return made

    old, new = Bot(), Bot()
    deployment = outlast_deploy(harness("old"))
    source = run(deployment)
    deployment.redeploy(harness("new"))
    one(deployment, source)
    assert new.heard == ["hello"]


def test_a_delegates_overlay_model_keeps_to_the_mandate(lab):
    deployment = lab(Bot(hello=[ask()]), profile=peers("helper", models=["default"]), other=(other := Bot()))
    deployment.client.set_policy("helper", "refine", ceilings={"models": ["other"]})
    activate(deployment.client, {"model": "other"}, "helper")
    run(deployment)
    assert other.heard == []


def test_an_empty_candidate_drops_an_overlay_that_was_rolled_back(lab):
    deployment = lab(bot := Bot())
    activate(deployment.client, {"system": "Withdrawn."})
    source = run(deployment)
    deployment.client.rollback("support")
    one(deployment, source)
    assert "Withdrawn." not in (bot.infos[-1].instructions or "")


def test_a_delegates_overlay_model_replaces_its_profiles_route(outlast_deploy):
    bot, old, new = Bot(hello=[ask()]), Bot(), Bot()
    harness = Harness(models={"old": old.agent().model, "new": new.agent().model})
    harness.add(bot.agent(), **peers("helper"))
    harness.add(bot.agent("helper"), route="old")
    deployment = outlast_deploy(harness)
    deployment.client.set_policy("helper", "refine", ceilings={"models": ["old", "new"]})
    activate(deployment.client, {"model": "new"}, "helper")
    run(deployment)
    assert (old.heard, new.heard) == ([], ["work"])


def test_a_probes_overlay_model_keeps_to_the_mandate(lab):
    deployment = lab(Bot(), profile={"mandate": {"models": ["default"]}}, other=(other := Bot()))
    deployment.client.set_policy("support", "refine", ceilings={"models": ["other"]})
    deployment.client.wait(deployment.client.probe(run(deployment).run_id, {"model": "other"}).run_id)
    assert other.heard == []


def test_an_interrupted_source_is_refused(lab):
    deployment = lab(Bot(hello=[call("refund", amount=1)]), profile={"policy": Rules(write="ask")})
    client = deployment.client
    client.send("support/a", "hello")
    waiting = client.wait_for_agent("support/a").approvals[0]
    client.send("support/a", "stop", urgency="interrupt")
    deployment.drain()
    source = client.get(waiting.run_id)
    with pytest.raises(ApiError, match="interrupted"):
        client.evaluate(source.run_id)


@pytest.mark.parametrize("own", [{"route": "default"}, {"max_steps": 1}])
def test_what_a_source_chose_over_an_overlay_it_chooses_again(lab, own):
    calls = [call("lookup"), call("lookup", order="B")]
    deployment = lab(Bot(hello=calls), other=Bot(hello=calls[::-1]))
    deployment.client.set_policy("support", "refine", ceilings={"models": ["other"]})
    activate(deployment.client, {"model": "other", "bounds": {"max_steps": 5}})
    assert divergence(one(deployment, run(deployment, **own))) == (None, False)


def test_a_probe_of_a_read_only_source_is_read_only(lab):
    deployment = lab(bot := Bot(hello=[call("refund", amount=1)]))
    client = deployment.client
    client.set_policy("support", "refine", probe_effects=["write"])
    activate(client, {"read_only": True})
    client.wait(client.probe(run(deployment, read_only=True).run_id, {}).run_id)
    assert bot.ran == []
