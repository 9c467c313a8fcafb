from datetime import timedelta

import pytest

from outlast import Rules
from outlast.features.mesh import peers as peer_module
from tests.agents.bot import Bot, book, fail, ops, tell, texts
from tests.mesh.team import ask, peers, results
from tests.scripted import call, run

FAR = {"far": {"agent_id": "helper/x"}}


def with_far(team, bot, sender=None, receiver=None):
    deployment = team(bot, durable=FAR, support=peers("far") | (sender or {}), helper=receiver or {})
    tell(deployment, "hi", agent="helper/x")
    return deployment


def test_a_peer_takes_the_message_once_on_its_own_history_and_budget_with_labels_both_ways(team):
    bot = Bot(hello=[call("read_crm"), ask("far")], work=[call("read_inbox"), book()])
    deployment = with_far(team, bot, receiver={"followups": True})
    deployment.crash_next("ask_peer")
    root = run(deployment)
    deployment.advance(3600)
    peer = tell(deployment, agent="helper/x")
    assert results(deployment, root) == [
        {"agent": "far", "answer": "re: work", "stop": "completed", "truncated": False, "error": None}
    ]
    assert texts(deployment, "helper/x") == ["hi", "re: hi", "work", "re: work"]
    assert (root.usage.requests, peer.tokens_used, root.delegations[0].run_id) == (3, 40, f"{peer.incarnation}:s2")
    assert ("untrusted_input" in root.flow_labels, "private_data" in peer.flow_labels) == (True, True)


def test_a_read_only_or_narrow_sender_binds_the_peers_segment(team):
    bot = Bot(hello=[ask("far")], work=[[call("refund", amount=1), call("jot"), call("lookup")]])
    deployment = with_far(team, bot, {"mandate": {"peers": ["far"], "tools": ["refund", "lookup"]}})
    run(deployment, read_only=True)
    assert bot.ran == [("lookup", "A")]
    tell(deployment, "work", agent="helper/x")
    assert len(bot.ran) == 4


@pytest.mark.parametrize("trouble", ["failed", "model_forbidden", "erased", "other_tenant", "full"])
def test_trouble_at_the_peer_is_an_error_with_no_text(team, monkeypatch, trouble):
    bot = Bot(hello=[ask("far")], work=[fail])
    sender = {"mandate": {"peers": ["far"], "models": ["default"]}}
    receiver = {"route": "big"} if trouble == "model_forbidden" else {}
    deployment = with_far(team, bot, sender, receiver) if not receiver else None
    if receiver:
        deployment = team(bot, {"models": {"big": bot.agent().model}}, FAR, support=sender, helper=receiver)
        tell(deployment, "hi", agent="helper/x")
    if trouble == "erased":
        deployment.client.erase_agent("helper/x")
    monkeypatch.setattr(peer_module, "MAX_HELD", 0 if trouble == "full" else 1)
    [result] = results(deployment, run(deployment, tenant="acme" if trouble == "other_tenant" else None))
    expected = trouble if trouble in ("failed", "model_forbidden") else "peer_unavailable"
    assert (result.get("verdict") or result["stop"], bool(result["error"]), result.get("answer", "")) == (
        expected,
        True,
        "",
    )


def test_a_late_reply_is_dropped_and_asking_again_is_a_new_task(team, sql):
    bot = Bot(hello=[ask("far", "one"), call("refund", amount=1), ask("far", "two")])
    deployment = with_far(team, bot, {"policy": Rules(write="ask")})
    deployment.client.control("helper/x", "pause")
    began, waiting = deployment.now, run(deployment)
    assert timedelta(minutes=10) <= deployment.now - began < timedelta(minutes=11)
    state = sql("SELECT state::text FROM outlast.runs WHERE id = %s", waiting.run_id)
    deployment.client.control("helper/x", "resume")
    deployment.drain()
    assert sql("SELECT state::text FROM outlast.runs WHERE id = %s", waiting.run_id) == state

    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    answers = [(each["stop"], each["answer"]) for each in results(deployment, deployment.client.wait(waiting.run_id))]
    assert answers == [("reply_timeout", ""), ("completed", "re: two")]
    assert texts(deployment, "helper/x")[2:] == ["one", "re: one", "two", "re: two"]


def test_an_interrupt_ends_the_wait_and_the_message_is_still_applied(team):
    deployment = with_far(team, Bot(go=[ask("far")]))
    client = deployment.client
    client.control("helper/x", "pause")
    client.send("support/a", "go")
    deployment.drain()
    assert tell(deployment, "stop", urgency="interrupt").last_answer == "re: stop"
    client.control("helper/x", "resume")
    assert tell(deployment, agent="helper/x").last_answer == "re: work"


@pytest.mark.parametrize("ring", ["ab", "abc"])
@pytest.mark.parametrize("through_a_batch", [False, True])
def test_agents_that_ask_each_other_at_once_do_not_hang(team, ring, through_a_batch):
    asks = {name: [ask(f"peer-{after}", "help")] for name, after in zip(ring, ring[1:] + ring[0], strict=True)}
    bot = Bot(**asks, **{f"via {name}": [[ask(task=name), ask(task="idle")]] for name in ring})
    durable = {f"peer-{name}": {"agent_id": f"support/{name}"} for name in ring}
    deployment = team(
        bot, durable=durable, support=peers("helper", *durable) | {"parallel_children": 2}, helper=peers(*durable)
    )
    for name in ring:
        deployment.client.send(f"support/{name}", f"via {name}" if through_a_batch else name)
    deployment.drain()
    assert {agent.status for agent in deployment.client.agents()} == {"idle"}
    roots = [deployment.client.get(each.run_id) for each in ops(deployment) if each.kind == "support"]
    ends = [each.refusal or each.stop for root in roots for each in root.delegations if "peer" in each.chain[-1]]
    assert sorted(ends) == ["completed"] * (len(ring) - 1) + ["deadlock"]


def test_a_peers_questions_do_not_use_up_a_follow_ups_tokens(team):
    bot = Bot(later=[book(60)], hello=[ask("far")])
    deployment = with_far(team, bot, receiver={"followups": True, "max_total_tokens": 50})
    tell(deployment, "later", agent="helper/x")
    for _ in range(3):
        run(deployment)
    deployment.advance(7200)
    assert "followup" in bot.heard, ops(deployment)[-1].stop


def test_erasing_a_peer_ends_the_wait_for_it(team):
    deployment = with_far(team, Bot(hello=[ask("far")]))
    client = deployment.client
    client.control("helper/x", "pause")
    root = client.start("support", "hello")
    deployment.drain()
    client.erase_agent("helper/x")
    [result] = results(deployment, client.wait(root.run_id))
    assert result["verdict"] == "peer_unavailable"


def test_erasing_a_run_takes_its_held_question_from_a_peer(team):
    deployment = with_far(team, Bot(hello=[ask("far", "MARKER")]))
    client = deployment.client
    client.control("helper/x", "pause")
    root = client.start("support", "hello")
    deployment.drain()
    report = client.erase_run(root.run_id, copies=True)
    client.control("helper/x", "resume")
    deployment.drain()
    assert "MARKER" not in texts(deployment, "helper/x"), report


def test_a_durable_peer_cannot_get_round_its_senders_flow_rule(team):
    bot = Bot(hello=[call("read_inbox"), call("read_crm"), ask("far")], work=[call("email")])
    deployment = with_far(team, bot, {"flow_rules": "rule_of_two"})
    deployment.client.start("support", "hello")
    deployment.drain()
    assert ([approval.tool for approval in deployment.client.approvals()], bot.ran) == (["email"], [])
