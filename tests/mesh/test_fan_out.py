import pytest
from pydantic_ai import ApprovalRequired
from pydantic_ai.capabilities import AbstractCapability

from examples import mesh
from outlast import Harness, Rules
from tests.agents.bot import AGENT, Bot, fail, ops, tell
from tests.mesh.team import ask, peers, results
from tests.scripted import call, run

ASKS = {"policy": Rules(write="ask")}


def test_siblings_run_together_on_even_shares_and_merge_in_call_order(team):
    steps = {
        "a": [call("read_inbox"), call("refund", amount=1)],
        "b": [call("read_crm"), fail],
        "c": [ask("clerk", "x")] * 2,
    }
    bot = Bot(hello=[[ask(task=task) for task in "abc"]], **steps)
    profile = peers("helper", "clerk", max_delegations=7) | {"parallel_children": 99, "max_total_tokens": 312}
    deployment = team(bot, support=profile, helper=peers("clerk") | ASKS, clerk={})
    deployment.crash_next("tool")
    client, waiting = deployment.client, run(deployment)
    [approval] = waiting.approvals
    first, second, third = (client.get(f"{waiting.run_id}:d{n}") for n in (1, 2, 3))
    assert [each.status for each in (first, second, third)] == ["suspended", "failed", "completed"]
    assert [next(client.events(each.run_id)).limits["max_total_tokens"] for each in (first, second, third)] == [
        101,
        101,
        100,
    ]
    assert ("private_data" in first.flow_labels, "untrusted_input" in second.flow_labels) == (False, False)

    client.approve(approval.run_id, approval.signal)
    root = client.wait(waiting.run_id)
    found = [record.refusal or record.run_id.partition(":")[2] for record in root.delegations]
    assert found == ["d1", "d2", "d3:d1", "fan_out_exhausted", "d3"]
    assert [result["answer"] for result in results(deployment, root)] == ["re: a", "", "re: c"]
    assert ({"private_data", "untrusted_input"} < {*root.flow_labels}, root.usage.requests) == (True, 10)


@pytest.mark.parametrize(
    ("size", "calls", "serial"),
    [
        (0, "dd", [None, None]),
        (2, "d", ["single_call"]),
        (2, "dld", ["not_consecutive"] * 2),
        (2, "ddddd", [None] * 4 + ["bound_reached"]),
        (2, "dpd", ["not_consecutive", "durable_peer", "not_consecutive"]),
    ],
)
def test_a_delegation_that_ran_alone_says_why(team, size, calls, serial):
    made = [{"d": ask(task=f"t{n}"), "p": ask("far"), "l": call("lookup")}[each] for n, each in enumerate(calls)]
    profile = peers("helper", "far") | {"parallel_children": size}
    deployment = team(Bot(hello=[made]), durable={"far": {"agent_id": "helper/x"}}, support=profile, helper={})
    root = run(deployment)
    assert [record.serial for record in root.delegations] == serial

    open_now, most = 0, 0
    for event in deployment.client.events(root.run_id):
        open_now += {"child_started": 1, "child_changed": -1}.get(event.type, 0)
        most = max(most, open_now)
    assert most == (2 if calls == "ddddd" else 1)


def test_an_interrupt_reaches_the_batch(team):
    bot = Bot(go=[[ask(), ask(task="quick")]], work=[call("refund", amount=1)])
    deployment = team(bot, support=peers("helper") | {"parallel_children": 2}, helper=ASKS)
    assert tell(deployment, "go").approvals
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    assert (tell(deployment).last_answer, bot.ran) == ("re: stop", [])
    assert [each.stop for each in ops(deployment)] == ["interrupted", "interrupted", "completed", "completed"]


def test_the_example_holds_the_leak_for_a_person(outlast_deploy, capsys):
    mesh.play(deployment := outlast_deploy(mesh.harness))
    printed = capsys.readouterr().out
    assert (printed.count("researcher: completed"), mesh.sent, deployment._crashes) == (3, [], [])
    assert "Held for a person: send_email {'to': 'eve@example.com', 'body': 'Ann Lee" in printed


def test_a_batch_whose_calls_are_approved_one_after_the_other_ends(outlast_deploy):
    class Gate(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            if call.tool_name == "delegate" and args["task"] == "risky" and not ctx.tool_call_approved:
                raise ApprovalRequired
            return args

    harness, bot = Harness(), Bot(hello=[[ask(), ask(task="risky")]], work=[call("refund", amount=1)])
    harness.add(bot.agent(capabilities=[Gate()]), parallel_children=2, **peers("helper"))
    harness.add(bot.agent("helper"), policy=Rules(write="ask"))
    deployment = outlast_deploy(harness)
    client = deployment.client
    root = client.start("support", "hello").run_id
    deployment.drain()
    approvals = sorted(client.approvals(), key=lambda each: each.run_id)
    assert len(approvals) == 2
    for approval in approvals:  # the root's own, while the first child has yet to end
        client.approve(approval.run_id, approval.signal)
        deployment.drain()
    assert (client.get(root).status, bot.heard) == ("completed", ["hello", "work", "risky"])
