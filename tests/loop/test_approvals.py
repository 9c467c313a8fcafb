from datetime import timedelta

import pytest
from pydantic_ai import ApprovalRequired, RunContext

from outlast import ApiError, Deny, Harness, Rules
from tests.loop.shop import Shop
from tests.scripted import Script, call, run

ASK = Rules(write="ask")


def refusal(decide, *arguments):
    with pytest.raises(ApiError) as error:
        decide(*arguments)
    return error.value.status, error.value.code


def test_a_wait_holds_no_task_but_its_timer_and_an_approval_ends_it(deploy, sql):
    shop = Shop([call("lookup"), call("refund", "c1", amount=40), call("lookup", order="B")])
    deployment = deploy(shop.agent(), policy=ASK)
    waiting = run(deployment)
    [approval] = waiting.approvals

    assert (waiting.status, shop.ran) == ("suspended", [("lookup", "A")])
    assert (approval.signal, approval.tool, approval.arguments) == ("tool_approval:0:1:c1", "refund", {"amount": 40})
    assert approval.deadline == deployment.now + timedelta(hours=1)
    assert sql("SELECT type FROM outlast.tasks") == [("timer",)]

    deployment.client.approve(waiting.run_id, approval.signal)
    assert deployment.client.get(waiting.run_id).status == "running"
    assert deployment.client.wait(waiting.run_id).status == "completed"
    assert shop.ran == [("lookup", "A"), ("refund", 40), ("lookup", "B")]
    assert sql("SELECT count(*) FROM outlast.tasks") == [(0,)]


def test_three_calls_decided_in_reverse_each_get_their_own_decision(deploy):
    shop = Shop([call("refund", amount=n) for n in (1, 2, 3)])
    deployment = deploy(shop.agent(), policy=ASK)
    client, waiting = deployment.client, run(deployment)
    first, second, third = (approval.signal for approval in waiting.approvals)

    client.approve(waiting.run_id, third)
    client.reject(waiting.run_id, second, "Not twice.")
    assert (client.wait(waiting.run_id).status, shop.ran) == ("suspended", [])
    client.edit(waiting.run_id, first, {"amount": 10})
    client.wait(waiting.run_id)

    assert shop.ran == [("refund", 10), ("refund", 3)]
    assert [result.outcome for result in shop.results] == ["success", "denied", "success"]
    assert "Not twice." in shop.results[1].content


def test_an_edit_is_checked_told_to_the_model_and_kept_beside_the_original(deploy):
    shop = Shop(call("refund", amount=100))
    deployment = deploy(shop.agent(), policy=ASK)
    client, waiting = deployment.client, run(deployment)
    where = waiting.run_id, waiting.approvals[0].signal

    for bad in ({"amount": "lots"}, {}, {"amount": 1, "to": "me"}):
        assert refusal(client.edit, *where, bad) == (422, "invalid_arguments")
    assert client.get(waiting.run_id) == waiting
    client.edit(*where, {"amount": 40})
    client.wait(waiting.run_id)

    assert shop.ran == [("refund", 40)]
    assert 'edited this call. Its arguments were changed to: {"amount": 40}' in shop.results[0].content
    events = {event.type: event for event in client.events(waiting.run_id)}
    assert events["approval_requested"].arguments == {"amount": 100}
    answered = events["wait_answered"]
    assert (answered.arguments, answered.by, answered.at) == ({"amount": 40}, "first", deployment.now)


def test_edited_arguments_face_the_policy_again(deploy):
    shop = Shop(call("refund", amount=50))
    deployment = deploy(shop.agent(), policy=lambda call: Deny("Too much.") if call.arguments["amount"] > 99 else "ask")
    waiting = run(deployment)
    deployment.client.edit(waiting.run_id, waiting.approvals[0].signal, {"amount": 5000})
    deployment.drain()

    assert (shop.ran, shop.results[0].outcome) == ([], "denied")
    assert "Too much." in shop.results[0].content


def test_at_the_deadline_the_call_is_not_run_and_a_late_decision_is_refused(deploy):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=ASK)
    client, waiting = deployment.client, run(deployment, approval_timeout=59.2)

    deployment.advance(59.5)
    assert client.get(waiting.run_id).status == "suspended"
    deployment.advance(0.5)
    assert (client.get(waiting.run_id).status, shop.ran) == ("completed", [])
    assert "no approval came" in shop.results[0].content
    assert refusal(client.approve, waiting.run_id, waiting.approvals[0].signal) == (409, "wait_closed")


def test_the_deadline_holds_when_its_timer_is_late(deploy, sql):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=ASK)
    waiting = run(deployment)
    sql("UPDATE outlast.test_clock SET now = now + interval '1 hour'")

    assert refusal(deployment.client.approve, waiting.run_id, waiting.approvals[0].signal) == (409, "wait_closed")
    deployment.drain()
    assert (deployment.client.get(waiting.run_id).status, shop.ran) == ("completed", [])


def test_a_repeat_of_the_winning_decision_changes_nothing_and_any_other_is_refused(deploy):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=ASK)
    client, waiting = deployment.client, run(deployment)
    where = waiting.run_id, waiting.approvals[0].signal

    for _ in range(3):
        client.edit(*where, {"amount": 2})
        deployment.drain()
    assert refusal(client.edit, *where, {"amount": 3}) == (409, "already_decided")
    assert refusal(client.reject, *where) == (409, "already_decided")
    assert refusal(client.approve, waiting.run_id, "tool_approval:9:9:x") == (404, "signal_not_found")
    assert shop.ran == [("refund", 2)]
    assert [event.type for event in client.events(waiting.run_id)].count("wait_answered") == 1


@pytest.mark.parametrize("id", ["same", "", "a/b?\x00é"])
def test_two_calls_with_one_id_are_decided_apart(deploy, id):
    shop = Shop([call("refund", id, amount=1), call("refund", id, amount=2)], call("refund", id, amount=3))
    deployment = deploy(shop.agent(), policy=ASK)
    client, waiting = deployment.client, run(deployment)
    first, second = (approval.signal for approval in waiting.approvals)

    client.approve(waiting.run_id, second)
    client.reject(waiting.run_id, first)
    [third] = client.wait(waiting.run_id).approvals

    assert shop.ran == [("refund", 2)]
    assert len({result.tool_call_id for result in shop.results}) == 2
    assert third.signal not in (first, second)


def test_nobody_is_asked_about_arguments_that_could_not_run(deploy):
    shop = Shop(call("refund", amount="all"))
    done = run(deploy(shop.agent(), policy=ASK))

    assert (done.status, shop.ran, shop.results[0].outcome) == ("completed", [], "retried")


def test_a_tool_may_ask_for_approval_itself(deploy):
    shop = Shop([call("refund", amount=1), call("wire", amount=500)], requires_approval=True)
    agent = shop.agent()

    @agent.tool
    def wire(ctx: RunContext, amount: int) -> None:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        shop.ran.append(("wire", amount))

    deployment = deploy(agent)
    waiting = run(deployment)
    for tool in ("refund", "wire"):
        assert [approval.tool for approval in waiting.approvals] == [tool]
        deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
        waiting = deployment.client.wait(waiting.run_id)
    assert (waiting.status, shop.ran) == ("completed", [("refund", 1), ("wire", 500)])


@pytest.mark.parametrize(
    ("change", "told"),
    [("removed", "was removed"), ("schema", "has changed"), ("effect", "has changed"), ("wording", "new refund")],
)
def test_a_deploy_during_a_wait_affects_a_call_only_if_its_tool_changed(deploy, change, told):
    deployment = deploy(Shop(call("refund", amount=1)).agent(), policy=ASK)
    waiting = run(deployment)

    def refund(amount: int) -> str:
        """Refund.

        Args:
            amount: In dollars.
        """
        return "new refund"

    def refund_cents(amount: int, cents: int = 0) -> str:
        return "new refund"

    script, harness = Script(), Harness()
    agent = script.agent(instructions="A new prompt.")
    if change != "removed":
        metadata = {"effect": "external"} if change == "effect" else None
        agent.tool_plain(name="refund", metadata=metadata)(refund_cents if change == "schema" else refund)
    harness.add(agent)
    deployment.redeploy(harness)
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)

    assert deployment.client.wait(waiting.run_id).status == "completed"
    assert told in script.results[0].content
    assert script.infos[-1].instructions == "A new prompt."
