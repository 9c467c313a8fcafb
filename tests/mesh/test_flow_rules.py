import pytest

from outlast import Harness, Rules
from tests.agents.bot import AGENT, Bot, fail, remember, tell
from tests.agents.test_episodes import consolidate, facts
from tests.agents.test_workspaces import with_files
from tests.mesh.team import ask, labelled, outcomes, peers
from tests.scripted import call, run, stored_results

INBOX, CRM, EMAIL = call("read_inbox", "i"), call("read_crm", "c"), call("email")
TWO = {"flow_rules": "rule_of_two"}
TAINT = "untrusted_input"


def decide(deployment, waiting, how="approve"):
    getattr(deployment.client, how)(waiting.approvals[0].run_id, waiting.approvals[0].signal)
    return deployment.client.wait(waiting.run_id)


@pytest.mark.parametrize(
    ("turns", "asked"),
    [
        ([INBOX, EMAIL], None),
        ([INBOX, CRM, call("lookup")], None),
        ([INBOX, CRM, EMAIL], "email"),
        ([[INBOX, CRM, call("refund", amount=1)]], "refund"),
        ([[EMAIL, INBOX, CRM]], "read_crm"),
    ],
)
def test_the_rule_of_two_asks_about_the_call_that_completes_the_three(team, turns, asked):
    deployment = team(Bot(hello=turns), support=TWO)
    deployment.crash_next("model")
    assert [approval.tool for approval in run(deployment).approvals] == ([asked] if asked else [])


def test_the_strictest_wins_and_only_calls_that_may_run_add_labels(team):
    rules = [{"labels": ["effect:write"], "action": "deny"}, {"labels": [TAINT], "action": "allow"}, {"labels": []}]
    bot = Bot(hello=[[call("refund", amount=1), call("nothing"), CRM, INBOX], call("lookup", order=1)])
    deployment = team(bot, support={"flow_rules": rules, "policy": Rules(write="ask", tools={"read_crm": "ask"})})
    ended = decide(deployment, run(deployment), "reject")
    assert outcomes(deployment, ended) == ["denied", "denied", "denied", "success", "retried"]
    assert ended.flow_labels == ["effect:read_only", TAINT]


@pytest.mark.parametrize(("recheck", "asks"), [("each_call", 4), ("until_approved", 3)])
def test_an_approval_releases_one_call_or_the_rule_but_no_call_that_is_already_waiting(team, recheck, asks):
    bot = Bot(hello=[EMAIL, [EMAIL, call("email")], ask()], work=[EMAIL])
    deployment = team(bot, support=peers("helper") | TWO | {"recheck": recheck}, helper={})
    waiting = decide(deployment, run(deployment, flow_labels=[TAINT, "private_data"]), "reject")
    while waiting.approvals:
        waiting = decide(deployment, waiting)
    assert (len(list(deployment.client.audit(action="decided"))), len(bot.ran)) == (asks, 3)
    assert (
        run(deployment, "work", thread_id=waiting.thread_id).status == "suspended"
    )  # it has the labels, and no release


def test_a_release_covers_no_child_in_a_batch(team):
    bot = Bot(hello=[EMAIL, [ask(), ask(task="idle")]], work=[EMAIL])
    profile = peers("helper") | TWO | {"recheck": "until_approved", "parallel_children": 2}
    deployment = team(bot, support=profile, helper={})
    waiting = decide(deployment, run(deployment, flow_labels=[TAINT, "private_data"]))
    assert [approval.run_id for approval in waiting.approvals] == [f"{waiting.run_id}:d1"]


def test_a_call_that_was_allowed_before_a_delegate_brought_labels_must_be_made_again(team):
    bot = Bot(hello=[CRM, [ask(), call("lookup"), EMAIL], EMAIL], work=[INBOX])
    deployment = team(bot, support=peers("helper") | TWO, helper={})
    waiting = run(deployment)
    assert outcomes(deployment, waiting) == ["success", "success", "success", "denied"]
    assert "Call it again" in stored_results(deployment, waiting)[-1]["content"]
    assert (waiting.approvals[0].tool, bot.ran) == ("email", [("lookup", "A")])


def test_a_tool_that_gains_a_label_in_a_deploy_does_not_run_on_its_old_approval(team):
    bot = Bot(hello=[call("refund", amount=1)])
    deployment = team(bot, support=TWO | {"policy": Rules(write="ask")})
    waiting = run(deployment)
    bot.refund_options = {"metadata": {"labels": ["money"]}}
    (harness := Harness()).add(bot.agent())
    deployment.redeploy(harness)
    assert (outcomes(deployment, decide(deployment, waiting)), bot.ran) == (["denied"], [])


def test_labels_follow_a_fork_and_an_export(team):
    deployment = team(Bot(hello=[INBOX]), support=TWO | {"allow_history": True})
    client, first = deployment.client, run(deployment)
    copies = [client.fork(first.run_id, "hi"), client.start("support", "hi", state=client.export_state(first.run_id))]
    assert [TAINT in client.wait(copy.run_id).flow_labels for copy in copies] == [True, True]


@pytest.mark.parametrize(
    ("kept", "profile", "reset"),
    [
        ([remember("x")], {"memory": True}, "reset_memory"),
        ([remember("x")], {"memory": {"keep": "state"}}, "reset_memory"),
        ([], {"memory": True, "episodes": True}, "reset_memory"),
        ([call("append")], {"workspace": True}, "reset_workspace"),
    ],
)
def test_labels_outlive_the_transcript_in_what_an_agent_keeps(deploy, kept, profile, reset):
    deployment = deploy(labelled(with_files(Bot(go=[INBOX, *kept], episodes=[facts]))), **TWO, **profile)
    tell(deployment, "go")
    if "episodes" in profile:
        consolidate(deployment)
    assert deployment.client.control(AGENT, "clear_transcript").flow_labels == []
    assert TAINT in tell(deployment, "hi").flow_labels
    for control in (reset, "clear_transcript"):
        deployment.client.control(AGENT, control)
    assert tell(deployment, "hi").flow_labels == []


def test_a_failed_op_keeps_its_labels_and_a_heartbeat_can_bring_some(team):
    deployment = team(Bot(go=[INBOX, fail]), support=TWO | {"heartbeat": {"every": 60, "flow_labels": ["feed"]}})
    tell(deployment, "go")
    deployment.advance(61)
    assert tell(deployment).flow_labels == ["effect:read_only", "feed", TAINT]


def test_a_badly_declared_label_or_rule_is_refused_at_add():
    with pytest.raises(ValueError, match="flow_rules"):
        Harness().add(Bot().agent(), flow_rules="rule_of_three")
    (bot := Bot()).refund_options = {"metadata": {"labels": "private_data"}}
    with pytest.raises(ValueError, match="tuple"):
        Harness().add(bot.agent())
