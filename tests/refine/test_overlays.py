import hashlib

import pytest

from outlast import ApiError, Harness
from tests.agents.bot import AGENT, Bot, ops, tell
from tests.api.test_access import client_with
from tests.mesh.team import ask, peers
from tests.scripted import run

SKILL = {"name": "refunds", "summary": "How to refund.", "body": "Carefully."}


def activate(client, overlay, kind="support"):
    version = client.store_overlay(kind, overlay).version
    return client.activate(kind, version, expected_active=client.profile(kind).active)


def test_an_active_overlay_reaches_the_next_run_op_and_delegate(deploy):
    bot, other = Bot(), Bot()
    agent = bot.agent(instructions="Old.", system_prompt="Older.")
    deployment = deploy(agent, settings={"models": {"other": other.agent().model}}, memory=True, max_steps=3)
    client = deployment.client
    client.set_policy("support", "refine", ceilings={"max_steps": 9, "models": ["other"]})
    tell(deployment, "before")
    parts = {"system": "New.", "guardrails": "Be safe.", "tool_guidance": {"refund": "Rarely."}, "skills": [SKILL]}
    activate(client, parts | {"model": "other", "bounds": {"max_steps": 9}, "read_only": True})
    deployment.crash_next("setup")
    assert (tell(deployment, "after").profile_version, run(deployment).profile_version) == ("v1", "v1")
    for request, info in zip(other.requests, other.infos, strict=True):
        assert info.instructions.startswith("New.\n\n## Guardrails\nBe safe.")
        assert ("Old" in str([message.parts for message in request]), "- refunds: How" in info.instructions) == (
            False,
            True,
        )
        assert next(tool for tool in info.function_tools if tool.name == "refund").description == "Rarely."
    for each in ops(deployment)[1:]:
        assert [e.limits for e in client.events(each.run_id) if "limits" in e.model_extra][-1] == {
            "max_steps": 9,
            "read_only": True,
        }
    assert (bot.heard, other.heard) == (["before"], ["after", "hello"])
    assert [len(list(client.agents(profile_version=name))) for name in ("v1", "v2")] == [1, 0]


def test_a_delegate_runs_under_its_own_kinds_overlay_and_a_heartbeats_bounds_win(outlast_deploy):
    bot, harness = Bot(hello=[ask()]), Harness()
    harness.add(bot.agent(), **peers("helper"), heartbeat={"every": 60, "max_steps": 5})
    harness.add(bot.agent("helper"))
    deployment = outlast_deploy(harness)
    activate(deployment.client, {"guardrails": "Helper's."}, "helper")
    activate(deployment.client, {"bounds": {"max_steps": 2}})
    tell(deployment, "hello")
    assert ["Helper's." in (info.instructions or "") for info in bot.infos] == [False, True, False]
    for heartbeat in ("profile", {"every": 60}):
        deployment.client.control(AGENT, "set_heartbeat", heartbeat=heartbeat)
        deployment.advance(61)
        assert list(deployment.client.events(ops(deployment)[-1].run_id))[1].limits["max_steps"] == 5


def test_a_run_chooses_among_the_active_overlays_skills(deploy):
    deployment = deploy((bot := Bot()).agent(), skills=[SKILL | {"name": "old"}])
    activate(deployment.client, {"skills": [SKILL]})
    run(deployment, skills=["refunds"])
    assert "- refunds" in bot.infos[-1].instructions
    with pytest.raises(ApiError, match="no skill named 'old'"):
        run(deployment, skills=["old"])


@pytest.mark.parametrize(
    ("overlay", "cause"),
    [
        ({"sistem": "x"}, "sistem"),
        ({"tool_guidance": {"memory": "x"}}, "no tool 'memory'"),
        ({"model": "gone"}, "no model named"),
        ({"model": "other"}, "not among the ceilings"),
        ({"skills": [SKILL | {"summary": "x" * 201}]}, "summary"),
        ({"bounds": {"max_steps": 9}}, "ceiling of 8"),
        ({"read_only": False}, "never cleared"),
    ],
)
def test_a_bad_overlay_is_refused(deploy, overlay, cause):
    client = deploy(Bot().agent(), settings={"models": {"other": "test"}}, read_only=True, memory=True).client
    with pytest.raises(ApiError, match=cause):
        client.store_overlay("support", overlay)
    assert list(client.versions("support")) == []


def test_versions_are_listed_compared_activated_and_rolled_back_with_every_move_audited(deploy):
    deployment = deploy(Bot().agent())
    client = deployment.client
    with pytest.raises(ApiError, match="bare profile is active") as refusal:
        client.rollback("support")
    assert refusal.value.code == "nothing_to_roll_back"
    activate(client, {"system": "One.", "guardrails": "Same."})
    read = activate(client, {"system": "Two.", "guardrails": "Same."})
    assert [(each.version, each.active, each.author) for each in client.versions("support")] == [
        ("v2", True, "first"),
        ("v1", False, "first"),
    ]
    assert (
        client.version("support", "v1").digest == hashlib.sha256(b'{"guardrails":"Same.","system":"One."}').hexdigest()
    )
    assert client.diff_versions("support", "v1", "v2").changes == {"system": {"from": "One.", "to": "Two."}}

    with pytest.raises(ApiError, match="v2 is active"):
        client.activate("support", "v1", expected_active=None)
    with pytest.raises(ApiError, match="role `operator`"):
        client_with(deployment, "approver", None).rollback("support")
    assert [client.rollback("support").active for _ in range(2)] == ["v1", "v2"]
    with pytest.raises(ApiError, match="v2 is active"):
        client.rollback("support", expected_moves=read.moves)
    history = [
        (e.action.removeprefix("profile_"), e.details["from"], e.details["to"])
        for e in client.profile("support").history
    ]
    assert history[:4] == [
        ("move_refused", "v2", "v1"),
        ("rolled_back", "v1", "v2"),
        ("rolled_back", "v2", "v1"),
        ("move_refused", "v2", "v1"),
    ]


def test_a_version_that_no_longer_validates_fails_the_op_before_any_model_call(deploy):
    bot = Bot()
    deployment = deploy(bot.agent())
    client = deployment.client
    activate(client, {"bounds": {"max_steps": 8}})
    client.set_policy("support", "refine", ceilings={"max_steps": 7})
    error = tell(deployment, "hi").last_error
    assert (error.code, "overlay v1" in error.message, bot.requests) == ("invalid_overlay", True, [])
    with pytest.raises(ApiError, match="ceiling of 7"):
        run(deployment)
    client.rollback("support")
    with pytest.raises(ApiError, match="ceiling of 7"):
        client.activate("support", "v1", expected_active=None)
    deployment.advance(60)
    agent = client.agent(AGENT)
    assert (agent.last_answer, agent.last_error, agent.profile_version) == ("re: hi", None, None)


def test_a_refine_policy_changes_by_key_at_a_revision_and_lists_widenings_first(deploy):
    client = deploy(Bot().agent()).client
    client.set_policy("support", "refine", auto_adopt={"parts": ["skills"]}, approval_timeout="2h")
    policy = client.set_policy(
        "support", "refine", auto_adopt={"max_per_day": 0}, proposal_attempts=3, expected_revision=1
    )
    assert (policy.policy["auto_adopt"], policy.policy["approval_timeout"]) == (
        {"parts": ["skills"], "max_per_day": 0},
        "2h",
    )
    assert policy.history[0].details["changes"] == [
        {"key": "proposal_attempts", "from": 2, "to": 3, "widens": True},
        {"key": "auto_adopt.max_per_day", "from": 1, "to": 0, "widens": False},
    ]
    for change, cause in [
        ({"expected_revision": 1}, "revision 2"),
        ({"approval_timeout": "91d"}, "90d"),
        ({"x": 1}, "x"),
    ]:
        with pytest.raises(ApiError, match=cause):
            client.set_policy("support", "refine", **change)
    assert client.reset_policy("support", "refine").policy["approval_timeout"] == "7d"
