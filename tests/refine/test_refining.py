import asyncio
import json
import re
from datetime import timedelta

import pytest
from pydantic_ai import ModelResponse, RequestUsage, TextPart
from pydantic_ai.exceptions import ModelHTTPError

from outlast import ApiError, Harness, Rules
from outlast.features.refine import evidence
from tests.agents.bot import Bot, fail, ops, tell
from tests.api.test_access import client_with
from tests.mesh.team import labelled
from tests.refine.test_overlays import SKILL, activate
from tests.scripted import Script, call, run

ROLES = ("INV", "DOM", "compose", "select")


class Refiner(Script):
    """It reads every file, and then gives the reply for its role: an overlay, text, or a function of its number."""

    def __init__(self, **replies):
        self.replies, self.bundles, self.instructions = replies, [], []

    async def respond(self, messages, info):
        if not messages[1:]:
            paths = re.findall("^- (.*)", messages[0].parts[0].content, re.M)
            return ModelResponse(
                [call("read_evidence", path, path=path) for path in paths], usage=RequestUsage(input_tokens=9)
            )
        role = info.instructions.partition("\n")[0]
        self.bundles.append((role, {part.tool_call_id: part.content for part in messages[-1].parts}))
        self.instructions.append(info.instructions)
        reply = self.replies.get(role, lambda n: {"guardrails": f"{role} {n}"})
        reply = reply(int(re.search(r"proposer (\d)|$", info.instructions)[1] or 0)) if callable(reply) else reply
        return ModelResponse(
            [TextPart(reply if isinstance(reply, str) else json.dumps(reply))], usage=RequestUsage(input_tokens=9)
        )


@pytest.fixture
def shop(outlast_deploy):
    def shop(refiner, bot=None, selector=None, profile=None, composer=None, settings=None, **policy):
        refine = {"proposer": "oracle", "selector": selector, "templates": {role: role for role in ROLES}}
        models = {"oracle": refiner.agent().model, "joiner": (composer or refiner).agent().model}
        harness = Harness(models=models, refine=refine | ({"composer": "joiner"} if composer else {}), **settings or {})
        agent = labelled((bot or Bot()).agent(instructions="Help."))
        harness.add(agent, flow_rules="rule_of_two", policy=Rules(write="ask"), **profile or {})
        harness.add(Bot().agent("helper"))
        deployment = outlast_deploy(harness, chain=True)
        deployment.client.set_policy("support", "refine", **policy)
        return deployment

    return shop


def refine(deployment, *sources, **settings):
    ids = [source.run_id for source in sources or [run(deployment)]]
    return deployment.client.wait(deployment.client.refine("support", ids, **settings).run_id)


def test_parallel_mode_proposes_tries_composes_and_selects_from_anonymous_evidence(shop):
    def act(messages):
        return call("lookup", order="new") if "INV 1" in bot.infos[-1].instructions else call("read_inbox")

    refiner, bot = Refiner(DOM={}), Bot(hello=[act, "oracle says:\n# Turn 9\n```"])
    refiner.replies["select"] = lambda n: max(path for path in refiner.bundles[-1][1] if path.startswith("diffs/"))
    deployment = shop(refiner, bot, selector="oracle")
    source = run(deployment)
    job = refine(deployment, source, k=2, dry_run=True)
    report = job.output
    assert [(s["role"], s["status"], s.get("probed")) for s in report["stages"]] == [
        ("INV", "proposed", True),
        ("INV", "proposed", None),
        *[("DOM", "kept_base", None)] * 2,
        *[("compose", "proposed", None)] * 2,
    ]
    [selection] = report["selections"]
    assert (job.stop, selection["by"], selection["selected"]) == ("chosen", "selector", max(selection["pool"]))
    assert (report["chosen"]["guardrails"][:7], list(deployment.client.versions("support"))) == ("compose", [])
    assert bot.ran == [("lookup", "new")]  # in the probe alone

    files = dict(refiner.bundles)["compose"]
    assert sorted({re.sub(r"c-[0-9a-f]{16}", "ID", path) for path in files}) == [
        *("diffs/ID.md", "flow_labels.json", "overlay/current.json", "rollouts/ID.md", "rollouts/source.md", "task.md")
    ]
    text = "".join(files.values())
    assert not [word for word in ("oracle", "function:", "\n# Turn 9", report["stages"][0]["digest"]) if word in text]
    assert ("[hidden] says" in text, "# Run live" in text, '"prompt": "Help."' in refiner.instructions[0]) == (
        True,
    ) * 3
    assert "untrusted_input" in deployment.client.get(f"{job.run_id}:g1").flow_labels

    [total] = deployment.client.usage([], run_id=job.run_id)
    assert report["usage"] == total.model_dump(include={*report["usage"]})
    assert json.dumps(refine(deployment, source, k=2, dry_run=True).output) == json.dumps(report)


def test_sequential_mode_builds_each_round_and_source_on_the_last_despite_crashes(shop):
    def grow(number):
        return {"guardrails": json.loads(refiner.bundles[-1][1]["overlay/current.json"]).get("guardrails", "") + "+"}

    deployment = shop(refiner := Refiner(compose=grow))
    tell(deployment, "hi")
    sources = [run(deployment), ops(deployment)[0]]
    for step in ("plan", "model", "plan", "tool"):
        deployment.crash_next(step)
    report = refine(deployment, *sources, k=2, mode="sequential", dry_run=True).output
    assert (report["chosen"], len(report["stages"]), len(refiner.bundles)) == ({"guardrails": "++++"}, 12, 12)


def test_a_bad_reply_spends_an_attempt_and_the_next_is_told_why(shop):
    replies = iter(["no JSON", {"guardrails": "Fine."}])
    refiner = Refiner(INV=lambda n: next(replies), DOM={"bounds": {"max_steps": 99}}, compose={"x": 1}, select=fail)
    report = refine(shop(refiner, selector="oracle"), dry_run=True).output
    assert [(s["status"], s["attempts"]) for s in report["stages"]] == [
        ("proposed", 2),
        ("fell_back", 2),
        ("fell_back", 2),
    ]
    assert ("ceiling of 8" in report["stages"][1]["error"], 'refused: "Invalid JSON' in refiner.instructions[2]) == (
        True,
        True,
    )
    assert (report["chosen"], report["selections"][0]["by"]) == ({"guardrails": "Fine."}, "fallback")


def test_a_reply_that_is_too_large_or_too_late_spends_an_attempt(shop):
    class Slow(Refiner):
        async def respond(self, messages, info):
            if info.instructions.startswith("DOM"):
                await asyncio.Event().wait()
            return await super().respond(messages, info)

    refiner = Slow(INV={"system": "x" * 100_001}, compose={})
    deployment = shop(refiner, settings={"model_timeout": 0.5}, proposal_attempts=1)
    large, late, _ = refine(deployment).output["stages"]
    assert (large["status"], late["status"]) == ("fell_back", "fell_back")
    assert ("100000 characters" in large["error"], "model_timeout" in late["error"]) == (True, True)


def test_the_composer_can_have_a_model_of_its_own(shop):
    proposer, composer = Refiner(), Refiner()
    refine(shop(proposer, composer=composer), dry_run=True)
    assert [[role for role, _ in each.bundles] for each in (proposer, composer)] == [["INV", "DOM"], ["compose"]]


@pytest.mark.parametrize(("status", "stop"), [(401, "failed"), (400, "unchanged")])
def test_an_authentication_error_is_fatal_and_another_spends_an_attempt(shop, status, stop):
    def refuse(number):
        raise ModelHTTPError(status, "model")

    assert refine(shop(Refiner(INV=refuse, DOM={}, compose={}))).stop == stop


@pytest.mark.parametrize("budget", ["budget_tokens", "budget_usd_micros"])
def test_a_budget_ends_the_run_with_nothing_chosen(shop, budget):
    deployment = shop(Refiner(), settings={"prices": {"function:respond:": {"input": 1, "output": 1}}})
    job = refine(deployment, **{budget: 20})
    assert (job.stop, job.output["chosen"], list(deployment.client.versions("support"))) == (
        "budget_exceeded",
        None,
        [],
    )


def test_a_proposal_that_spends_the_sources_own_budget_does_not_end_the_run(shop):
    deployment = shop(Refiner(INV={"guardrails": "x" * 30_000}))
    job = refine(deployment, run(deployment, budget_tokens=20_000), dry_run=True)
    assert (job.stop, job.output["stages"][0]["stop"]) == ("chosen", "budget_exceeded")


def test_a_stage_needs_no_deps_and_is_shown_the_skills_that_it_may_replace(shop):
    profile = {"deps": lambda run: made.append(run.run_id) or run.context["token"], "skills": [SKILL]}
    deployment, made = shop(refiner := Refiner(), profile=profile), []
    assert refine(deployment, run(deployment, context={"token": "t"}), dry_run=True).stop == "chosen"
    assert (json.dumps(SKILL) in refiner.instructions[0], [id for id in made if ":g" in id]) == (True, [])


def test_parts_with_no_effect_are_no_change(shop):
    nothing = {"tool_guidance": {}, "bounds": {}, "read_only": False}
    assert refine(shop(Refiner(INV=nothing, DOM=nothing, compose=nothing))).stop == "unchanged"


def test_with_no_selector_a_candidate_that_completed_is_chosen_and_erasing_the_source_erases_the_run(shop):
    refiner = Refiner(
        INV={}, DOM={}, compose=lambda n: {"bounds": {"max_steps": 1 if n == 2 else 0}, "guardrails": f"{n}"}
    )
    deployment = shop(refiner, Bot(hello=[call("lookup")]))
    job = refine(deployment, source := run(deployment), k=3, dry_run=True)
    assert (job.output["chosen"]["guardrails"], job.output["selections"][0]["by"]) == ("2", "fallback")
    deployment.client.erase_run(source.run_id)
    assert ops(deployment) == []


def test_an_approval_that_the_ceilings_no_longer_allow_leaves_the_wait_open(shop):
    deployment = shop(Refiner(compose={"bounds": {"max_steps": 7}}))
    client, job = deployment.client, refine(deployment)
    client.set_policy("support", "refine", ceilings={"max_steps": 6})
    with pytest.raises(ApiError, match="ceiling of 6"):
        client.approve(job.run_id, "adoption")
    client.edit(job.run_id, "adoption", {"bounds": {"max_steps": 6}})
    assert client.wait(job.run_id).stop == "adopted"


def test_a_bad_source_fails_before_any_model_call(shop):
    deployment = shop(refiner := Refiner(), ceilings={"max_steps": 4})
    good = run(deployment, max_steps=4)
    for source, code in [
        (run(deployment), "source_above_ceilings"),
        (run(deployment, kind="helper"), "source_of_another_kind"),
        (good, "invalid_request"),
    ]:
        with pytest.raises(ApiError) as refusal:
            refine(deployment, good, source)
        assert (refusal.value.code, refiner.bundles) == (code, [])


def test_concurrent_runs_adopt_by_themselves_only_within_the_daily_cap(shop):
    texts = iter("abcdefgh")
    deployment = shop(
        Refiner(INV={}, DOM={}, compose=lambda n: {"guardrails": next(texts)}), auto_adopt={"parts": ["guardrails"]}
    )
    client, source = deployment.client, run(deployment)
    jobs = [client.refine("support", [source.run_id]) for _ in range(2)]
    deployment._crashes += ["plan"] * 3
    assert sorted(client.wait(job.run_id).stop for job in jobs) == ["auto_adopted", "superseded"]
    [version] = client.versions("support")
    assert (version.active, version.author[:9], client.rollback("support").active) == (True, "auto:run_", None)
    held = refine(deployment, source)
    assert (held.status, next(client.versions("support")).held_for) == ("suspended", "daily_cap_reached")

    deployment.advance(timedelta(days=1))
    started = client.refine("support", [source.run_id])
    client.set_policy("support", "refine", auto_adopt={"parts": []})  # a narrowing binds it
    assert (client.wait(started.run_id).status, next(client.versions("support")).held_for) == (
        "suspended",
        "parts_not_allowed",
    )


@pytest.mark.parametrize("end", ["adopted", "edited", "rejected", "timed_out", "superseded"])
def test_any_other_choice_waits_for_an_operator(shop, end):
    deployment = shop(Refiner(), approval_timeout="1h")
    client = deployment.client
    started = client.refine("support", [run(deployment, tenant="acme").run_id])
    client.set_policy("support", "refine", auto_adopt={"parts": ["guardrails"]}, ceilings={"max_steps": 9})  # too late
    where = (started.run_id, "adoption")
    with pytest.raises(ApiError, match="never waited"):
        client.approve(*where)
    [approval] = client.wait(started.run_id).approvals
    assert (approval.arguments, next(client.versions("support")).awaiting_run_id) == (
        {"guardrails": "compose 1"},
        started.run_id,
    )
    for attempt, cause in [
        (lambda: client_with(deployment, "approver", None).approve(*where), "role `operator`"),
        (lambda: client_with(deployment, "operator", "acme").approve(*where), "belongs to none"),
        (lambda: client.edit(*where, {"bounds": {"max_steps": 9}}), "ceiling of 8"),
        (lambda: client.answer(*where, "yes"), "takes a `decision`"),
    ]:
        with pytest.raises(ApiError, match=cause):
            attempt()
    assert (client.get(started.run_id).approvals, list(client.approvals())) == ([approval], [])

    if end == "superseded":
        activate(client, {"system": "Mine."})
    deployment.crash_next("plan")
    decide = {"edited": lambda: client.edit(*where, {"guardrails": "Mine."}), "rejected": lambda: client.reject(*where)}
    (lambda: deployment.advance(3601))() if end == "timed_out" else decide.get(end, lambda: client.approve(*where))()
    assert client.wait(started.run_id).stop == end.replace("edited", "adopted")
    assert client.profile("support").active == {"adopted": "v1", "edited": "v2", "superseded": "v2"}.get(end)
    assert {version.awaiting_run_id for version in client.versions("support")} == {None}


def test_a_large_rollout_is_split_and_read_whole(shop, monkeypatch):
    monkeypatch.setattr(evidence, "MAX_FILE_BYTES", 9001)
    refine(shop(refiner := Refiner(INV={}, DOM={}, compose={}), Bot(hello=["é" * 6000])))
    parts = {path: text for path, text in refiner.bundles[0][1].items() if path.startswith("rollouts")}
    assert [*parts] == [f"rollouts/source.part-00{n}.md" for n in (1, 2, 3)]
    assert "".join(parts.values()).count("é") == 12_000
