import pytest
from pydantic_ai import ToolCallPart

from outlast import ApiError, Harness, Rules
from tests.agents.bot import AGENT, Bot, fail, ops, tell
from tests.mesh.team import ask, outcomes, peers, results
from tests.scripted import call, run


@pytest.mark.parametrize("chain", [False, True])
def test_a_child_gets_only_its_task_and_gives_only_its_answer_despite_crashes(team, chain):
    bot = Bot(hello=[ask()], work=[ask("clerk", "file")], file=[call("refund", amount=1)])
    extras = {"memory": True, "followups": True, "sandbox": True}
    deployment = team(bot, chain=chain, support=peers("helper", "clerk"), helper=peers("clerk"), clerk=extras)
    for step in ("setup", "setup", "model", "tool", "tool"):
        deployment.crash_next(step)
    root = run(deployment, tenant="acme")
    assert results(deployment, root) == [
        {"agent": "helper", "answer": "re: work", "stop": "completed", "truncated": False}
    ]
    records = [(d.chain, d.run_id, d.steps_used, d.tool_calls, d.usage.requests) for d in root.delegations]
    assert records == [
        (["support", "helper", "clerk"], f"{root.run_id}:d1:d1", 1, 1, 2),
        (["support", "helper"], f"{root.run_id}:d1", 2, 2, 4),
    ]
    assert (root.usage.requests, root.steps_used, root.tool_calls, bot.ran) == (6, 3, 3, [("refund", 1)])

    request, info = next(pair for pair in zip(bot.requests, bot.infos, strict=True) if "clerk" in pair[1].instructions)
    assert [part.content for message in request for part in message.parts] == ["file"]
    assert not {tool.name for tool in info.function_tools} & {"delegate", "memory", "schedule_followup", "run_python"}
    assert "- clerk: The clerk.\n- helper: The helper." in bot.infos[0].function_tools[-1].description

    tree = list(deployment.client.tree(root.run_id))
    assert [(node.kind, node.tenant) for node in tree] == [(kind, "acme") for kind in ("support", "helper", "clerk")]
    [total] = deployment.client.usage([], run_id=root.run_id)
    assert total.input_tokens + total.output_tokens == sum(node.own_tokens for node in tree)


def test_a_childs_limits_are_its_own_its_parents_and_its_edges(team):
    bot = Bot(hello=[ask()])
    parent = {"max_steps": 1, "max_output_tokens": 50, "loop_guard": False, "approval_timeout": 7200, "read_only": True}
    parent |= {
        "usage_limits": {"request_limit": 2},
        "peer_bounds": {"helper": {"usage_limits": {"tool_calls_limit": 3}}},
    }
    own = {"max_steps": 5, "usage_limits": {"tool_calls_limit": 4, "request_limit": 9}}
    deployment = team(bot, support=peers("helper") | parent, helper=own)
    root = run(deployment)
    assert next(deployment.client.events(root.delegations[0].run_id)).limits == {
        **{name: parent[name] for name in ("max_output_tokens", "loop_guard", "approval_timeout", "read_only")},
        "max_steps": 5,
        "usage_limits": {"request_limit": 9, "tool_calls_limit": 3},
    }
    assert (root.status, root.usage.requests) == ("completed", 3)  # past its own `request_limit`


def test_a_child_waits_for_approval_under_its_parents_policy_and_the_root_lists_it(team):
    bot = Bot(hello=[ask()], work=[call("refund", amount=1)])
    deployment = team(bot, support=peers("helper") | {"policy": Rules(write="ask")}, helper={})
    client, root = deployment.client, run(deployment)
    [approval] = root.approvals
    assert (root.status, approval.run_id, bot.ran) == ("suspended", f"{root.run_id}:d1", [])
    client.approve(approval.run_id, approval.signal)
    assert client.get(root.run_id).status == "running"
    assert (client.wait(root.run_id).status, bot.ran) == ("completed", [("refund", 1)])


@pytest.mark.parametrize("end", ["cancel", "erase"])
def test_a_cancel_or_an_erase_reaches_the_whole_tree(team, sql, end):
    bot = Bot(hello=[ask()], work=[ask("clerk", "file")], file=[call("refund", amount=1)])
    deployment = team(
        bot, support=peers("helper", "clerk"), helper=peers("clerk"), clerk={"policy": Rules(write="ask")}
    )
    root = run(deployment)
    (deployment.client.cancel if end == "cancel" else deployment.client.erase_run)(root.run_id)
    deployment.drain()
    assert [each.status for each in ops(deployment)] == ["cancelled"] * 3 * (end == "cancel")
    assert (sql("TABLE outlast.tasks"), list(deployment.client.approvals())) == ([], [])


def test_a_child_that_fails_or_is_cancelled_is_a_result(team):
    bot = Bot(hello=[ask(task="bad"), ask()], bad=[fail], work=[call("refund", amount=1)])
    deployment = team(bot, support=peers("helper"), helper={"policy": Rules(write="ask")})
    waiting = run(deployment)
    deployment.client.cancel(waiting.approvals[0].run_id)
    root = deployment.client.wait(waiting.run_id)
    assert [(each["stop"], each["answer"]) for each in results(deployment, root)] == [("failed", ""), ("cancelled", "")]
    assert root.usage.requests == 4


@pytest.mark.parametrize(
    ("parent", "peer", "kept"), [({}, {}, 8000), ({}, {"answer_limit": 9}, 9), ({"max_request_bytes": 6000}, {}, 1000)]
)
def test_a_long_answer_is_cut(team, caplog, parent, peer, kept):
    deployment = team(Bot(hello=[ask()], work=["x" * 9000]), support=peers("helper") | parent, helper=peer)
    [result] = results(deployment, root := run(deployment))
    assert (result["answer"], result["truncated"]) == ("x" * kept + "…[truncated]", True)
    assert (root.delegations[0].answer_truncated, "was cut" in caplog.text) == (True, True)


@pytest.mark.parametrize(
    ("asked", "mandate", "verdict", "name"),
    [
        (call("delegate", agent="helper"), {}, "invalid_arguments", "_invalid"),
        (call("delegate", agent="helper", task="x", more=1), {}, "invalid_arguments", "_invalid"),
        (ask("Not A Name"), {}, "not_permitted", "_invalid"),
        (ask("clerk"), {}, "not_permitted", "clerk"),
        (ask("ghost"), {}, "unknown_peer", "ghost"),
        (ToolCallPart("delegate", '{"agent": "ghost", "task": "x"}'), {"peers": ["ghost"]}, "unknown_peer", "ghost"),
        (ask("support"), {"max_depth": 0}, "cycle", "support"),
        (ask(), {"max_depth": 0, "max_delegations": 0}, "depth_exceeded", "helper"),
        (ask(), {"max_delegations": 0, "models": ["default"]}, "fan_out_exhausted", "helper"),
        (ask(), {"models": ["default"]}, "model_forbidden", "helper"),
        (ask(), {}, "budget_exhausted", "helper"),
    ],
)
def test_a_refusal_runs_nothing_and_says_why(team, asked, mandate, verdict, name):
    bot = Bot(hello=[asked])
    profile = {"mandate": {"peers": ["helper", "ghost", "support"]} | mandate, "max_total_tokens": 10}
    deployment = team(bot, support=profile, helper={"route": "big"}, clerk={})
    root = run(deployment)
    [result], [record] = results(deployment, root), root.delegations
    assert (result["verdict"], bool(result["error"]), len(ops(deployment))) == (verdict, True, 1)
    assert (record.chain, record.refusal, record.run_id, record.stop) == (["support", name], verdict, None, None)
    assert ("delegate" in bot.tools) == ("peers" not in mandate)


def test_delegations_are_counted_over_the_whole_tree_and_only_unrefused_ones_are_numbered(team):
    bot = Bot(hello=[ask("ghost"), ask(), ask("clerk", "b"), ask("clerk", "c")], work=[ask("clerk", "a")])
    deployment = team(bot, support=peers("helper", "clerk", max_delegations=3), helper=peers("clerk"), clerk={})
    root = run(deployment)
    found = [record.refusal or record.run_id.partition(":")[2] for record in root.delegations]
    assert found == ["not_permitted", "d1:d1", "d1", "d2", "fan_out_exhausted"]


def test_the_tree_shares_the_roots_tokens(team):
    bot = Bot(hello=[ask()], work=[call("lookup", order=str(n)) for n in range(5)])
    deployment = team(bot, support=peers("helper") | {"max_total_tokens": 35}, helper={"max_total_tokens": 1000})
    root = run(deployment)
    assert (root.stop, root.delegations[0].stop, len(bot.requests)) == ("tokens_exhausted", "tokens_exhausted", 4)


def test_a_roster_that_changes_does_not_reach_a_run_that_has_looked_it_up(team):
    bot = Bot(hello=[call("refund", amount=1), ask()], work=[call("lookup")])
    deployment = team(bot, support=peers("helper") | {"policy": Rules(write="ask")}, helper={})
    waiting = run(deployment)
    (harness := Harness()).add(bot.agent())
    harness.add(bot.agent("helper"), max_steps=0)
    deployment.redeploy(harness)
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    assert [record.stop for record in deployment.client.wait(waiting.run_id).delegations] == ["completed"]


def test_a_tool_outside_the_mandate_is_hidden_and_denied(team):
    bot = Bot(hello=[ask()], work=[[call("lookup"), call("refund", amount=1), call("email")]])
    profile = peers("helper", tools=["lookup", "email"]) | {"memory": True, "followups": True}
    deployment = team(bot, support=profile, helper=peers(tools=["lookup", "refund"]))
    root = run(deployment, memory_scope="s")
    assert bot.tools == {"lookup", "email", "delegate", "schedule_followup"}
    assert (outcomes(deployment, root.delegations[0]), bot.ran) == (["success", "denied", "denied"], [("lookup", "A")])


def test_an_approver_can_redirect_a_delegation(team):
    bot = Bot(hello=[ask()])
    profile = peers("helper", "clerk") | {"policy": Rules(tools={"delegate": "ask"}), "parallel_children": 2}
    deployment = team(bot, support=profile, helper={}, clerk={})
    waiting = run(deployment)
    deployment.client.edit(waiting.run_id, waiting.approvals[0].signal, {"agent": "clerk", "task": "other"})
    [record] = deployment.client.wait(waiting.run_id).delegations
    assert (record.chain[-1], record.serial, bot.heard[1]) == ("clerk", "gated", "other")


def test_an_interrupt_reaches_a_child_that_runs_alone(team):
    bot = Bot(go=[ask()], work=[call("refund", amount=1)])
    deployment = team(bot, support=peers("helper"), helper={"policy": Rules(write="ask")})
    assert tell(deployment, "go").status == "waiting_approval"
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    deployment.drain()
    assert [each.stop for each in ops(deployment)] == ["interrupted", "interrupted", "completed"]


def test_routes_are_chosen_by_task_peer_profile_and_heartbeat(team):
    bot, fast, smart = (Bot(hello=[ask(), ask("clerk", "file")]) for _ in range(3))
    settings = {"models": {"fast": fast.agent().model, "smart": smart.agent().model}}
    profile = peers("helper", "clerk") | {"heartbeat": {"every": 60, "route": "smart"}}
    deployment = team(bot, settings, support=profile, helper={}, clerk={"route": "smart"})
    run(deployment, route="fast")
    tell(deployment, "hi")
    deployment.advance(61)
    assert (bot.heard, fast.heard, smart.heard) == (["hi"], ["hello", "work"], ["file", "tick"])
    failed = run(deployment, route="gone")
    assert (failed.failure.code, failed.usage.requests) == ("unknown_model", 0)
    assert run(deployment, route="fast", mandate={"models": ["smart"]}).stop == "model_forbidden"


def test_a_run_keeps_the_route_that_it_began_with(team):
    old, new = Bot(hello=[call("refund", amount=1)]), Bot()
    models = {"old": old.agent().model, "new": new.agent().model}
    deployment = team(Bot(), {"models": models}, support={"route": "old", "policy": Rules(write="ask")})
    waiting = run(deployment)
    (harness := Harness(models=models)).add(new.agent(), route="new")
    deployment.redeploy(harness)
    deployment.advance(3601)
    assert (deployment.client.get(waiting.run_id).status, len(old.requests), new.requests) == ("completed", 2, [])


@pytest.mark.parametrize(
    ("mandate", "code"),
    [
        ({"admin": True}, "invalid_mandate"),
        ({"peers": ["Not A Name"]}, "invalid_mandate"),
        ({"tools": ["é" * 65]}, "invalid_mandate"),
        ({"flow_labels": ["a\nb"]}, "invalid_mandate"),
        ({"tools": [str(n) for n in range(257)]}, "invalid_mandate"),
        ({"chain": ["support", "other"]}, "cycle"),
        ({"chain": list("abcde"), "max_depth": 9}, "depth_exceeded"),
    ],
)
def test_a_bad_inbound_mandate_is_refused(team, mandate, code):
    with pytest.raises(ApiError) as refusal:
        run(team(Bot(), support={}), mandate=mandate)
    assert (refusal.value.status, refusal.value.code) == (422, code)
