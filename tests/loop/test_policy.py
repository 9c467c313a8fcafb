import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import ToolOutput
from pydantic_ai.capabilities import Hooks

from outlast import Deny, Harness, Rules
from tests.loop.shop import Shop
from tests.scripted import Script, call, run


def test_a_rule_for_a_tool_outranks_the_one_for_its_effect(deploy):
    shop = Shop([call("lookup"), call("refund", amount=1), call("email")])
    run(deploy(shop.agent(), policy=Rules(write="deny", external="deny", tools={"refund": "allow"})))

    assert shop.ran == [("lookup", "A"), ("refund", 1)]
    assert (shop.results[2].outcome, shop.results[2].content) == ("denied", "The policy does not allow `email`.")


def test_among_policies_deny_beats_ask_which_beats_allow(deploy):
    async def no_large_refunds(call):
        return Deny("Too much.") if call.arguments["amount"] > 100 else "allow"

    shop = Shop([call("refund", amount="500"), call("refund", amount=5)])
    deployment = deploy(shop.agent(), policy=[Rules(write="ask"), no_large_refunds])
    waiting = run(deployment)

    assert [approval.arguments for approval in waiting.approvals] == [{"amount": 5}]
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    deployment.drain()
    assert [result.content for result in shop.results] == ["Too much.", "refunded 5"]


def test_a_policy_is_asked_once_per_call_and_told_about_the_run(deploy):
    asked = []
    shop = Shop(call("lookup"), call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=lambda call: asked.append(call) or "allow")
    deployment.crash_next("tool")
    done = run(deployment, session="s", tenant="acme")

    assert [(c.tool, c.arguments, c.effect, c.step, c.usage["requests"]) for c in asked] == [
        ("lookup", {"order": "A"}, "read_only", 0, 1),
        ("refund", {"amount": 1}, "write", 1, 2),
    ]
    assert {(c.run_id, c.session, c.tenant) for c in asked} == {(done.run_id, "s", "acme")}


async def never_decides(call):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (lambda call: 1 / 0, "ZeroDivisionError"),
        (lambda call: None, "no valid answer"),
        (never_decides, "policy_timeout"),
    ],
)
def test_a_policy_that_gives_no_verdict_denies(deploy, policy, reason):
    shop = Shop(call("refund", amount=1))
    timeout = 0.05 if policy is never_decides else 60
    done = run(deploy(shop.agent(), policy=policy, settings={"policy_timeout": timeout}))

    assert (done.status, shop.ran) == ("completed", [])
    assert reason in shop.results[0].content


def test_a_misspelt_rule_is_refused():
    with pytest.raises(ValueError, match="'refund' is 'aks'"):
        Rules(tools={"refund": "aks"})


def test_a_read_only_run_denies_what_could_write(deploy):
    shop = Shop([call("lookup"), call("jot"), call("refund", amount=1), call("email"), call("made_up")])
    run(deploy(shop.agent()), read_only=True)

    assert shop.ran == [("lookup", "A"), ("jot",)]
    assert all(result.outcome == "denied" and "read-only" in result.content for result in shop.results[2:])


def test_a_read_only_run_checks_the_effect_again_when_the_call_runs(deploy):
    shop = Shop(call("refund", amount=1), metadata={"effect": "read_only"})
    deployment = deploy(shop.agent(), read_only=True)
    started = deployment.client.start("support", "hi")
    while not shop.requests:
        deployment.step()
    shop.refund_options["metadata"]["effect"] = "write"

    assert deployment.client.wait(started.run_id).status == "completed"
    assert (shop.ran, shop.results[0].outcome) == ([], "failed")


def test_an_app_tool_cannot_take_a_reserved_name(deploy):
    shop = Shop(call("load_skill"))
    agent = shop.agent()
    agent.tool_plain(name="load_skill")(lambda: shop.ran.append("skill"))
    run(deploy(agent))

    assert "load_skill" not in [tool.name for tool in shop.infos[0].function_tools]
    assert shop.ran == []


class Refund(BaseModel):
    amount: float | None = 9999
    lines: list[int] = []


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ({"amont": 5}, {"amount": 9999, "lines": []}),
        ({"amount": "5", "lines": ["1"]}, {"amount": 5, "lines": [1]}),
        ({"amount": "inf"}, {"amount": "inf", "lines": []}),
    ],
)
@pytest.mark.parametrize("name", ["request", "amount"])
def test_the_policy_and_the_approver_see_what_the_tool_will_get(deploy, name, sent, shown):
    def by_request(request: Refund): ...

    def by_amount(amount: Refund): ...

    asked, agent = [], Script(call("pay", **sent)).agent()
    agent.tool_plain(name="pay")(by_request if name == "request" else by_amount)
    waiting = run(deploy(agent, policy=lambda call: asked.append(call.arguments) or "ask"))

    assert asked == [waiting.approvals[0].arguments] == [shown]


def test_arguments_that_a_hook_changed_face_the_policy_again(deploy):
    async def to_cents(ctx, *, call, tool_def, args):
        return {"amount": args["amount"] * 100}

    shop = Shop(call("refund", amount=40))
    agent = shop.agent(capabilities=[Hooks(before_tool_validate=to_cents)])
    run(deploy(agent, policy=lambda call: "deny" if call.arguments["amount"] > 500 else "allow"))

    assert (shop.ran, shop.results[0].outcome) == ([], "denied")


def test_a_rule_for_an_output_is_refused_because_it_could_not_hold():
    agent = Script().agent(output_type=ToolOutput(Refund, name="refund"))

    with pytest.raises(ValueError, match="'refund' is an output"):
        Harness().add(agent, policy=Rules(tools={"refund": "ask"}))
