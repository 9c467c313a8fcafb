from datetime import timedelta

import httpx2
import pytest

from outlast import ApiError, Ask, Client, Harness, Rules
from outlast.engine import history
from tests.agents.bot import AGENT, Bot, fail
from tests.commands import commands
from tests.loop.shop import Shop
from tests.loop.test_webhooks import APPROVE, SECRET, approver  # noqa: F401
from tests.mesh.team import ask, peers
from tests.scripted import call, run

FINANCE, SOMEONE_ELSE = Ask("Over $100.", group="finance"), Ask("Four eyes.", not_starter=True)


def holder(deployment, *groups, name=""):
    key = deployment.client.create_key("approver", name=name, groups=groups).key
    return Client("http://outlast.test", key, transport=deployment.transport)


def refuses(client, approval):
    """Every decision, and it changes nothing."""
    where = approval.run_id, approval.signal
    for decide in (client.approve, client.reject, lambda *where: client.edit(*where, {"amount": 1})):
        with pytest.raises(ApiError) as raised:
            decide(*where)
        assert (raised.value.status, raised.value.code) == (403, "may_not_decide")
    return approval in client.approvals()


def test_only_the_group_decides_and_history_names_the_key_and_the_person(deploy):
    shop = Shop(call("refund", amount=500))
    deployment = deploy(shop.agent(), policy=Rules(write=FINANCE))
    [approval] = (waiting := run(deployment)).approvals
    assert (approval.reason, approval.groups) == ("Over $100.", ["finance"])
    assert refuses(deployment.client, approval) and refuses(holder(deployment, "sales"), approval)

    deployment.crash_next("tool")
    finance = holder(deployment, "sales", "finance", name="slack")
    for _ in range(2):
        finance.approve(approval.run_id, approval.signal, on_behalf_of="Ann")
    assert deployment.client.wait(waiting.run_id).status == "completed"
    [decided] = (event for event in deployment.client.events(waiting.run_id) if event.type == "wait_answered")
    assert (decided.key_name, decided.on_behalf_of, {*shop.ran}) == ("slack", "Ann", {("refund", 500)})


def test_the_terms_of_every_policy_hold(deploy):
    policies = [Rules(write=FINANCE), Rules(write="ask"), lambda _: Ask("Legal.", "legal", timedelta(minutes=5))]
    deployment = deploy(Shop(call("refund", amount=1)).agent(), policy=policies)
    [approval] = run(deployment).approvals

    assert (approval.reason, approval.deadline) == ("Over $100.\nLegal.", deployment.now + timedelta(minutes=5))
    assert refuses(holder(deployment, "finance"), approval)
    holder(deployment, "finance", "legal").approve(approval.run_id, approval.signal)


def test_each_call_has_its_own_timeout(deploy):
    shop = Shop([call("refund", amount=60), call("refund", amount=7200)])
    deployment = deploy(shop.agent(), policy=lambda call: Ask("", timeout=call.arguments["amount"]))
    waiting = run(deployment)
    deployment.advance(7000)

    assert deployment.client.get(waiting.run_id).approvals == waiting.approvals[1:]


@pytest.mark.parametrize("how", ["run", "delegate", "retry", "message", "peer", "function", "steer", "fork"])
def test_whoever_set_it_going_cannot_decide(outlast_deploy, how):
    failures, refund = [fail], call("refund", amount=1)
    bot = Bot(pay=[refund], delegate=[ask("support", "pay")], peer=[ask("far", "pay")])
    bot.replies["retry"] = [lambda messages: failures.pop()(messages) if failures else refund]
    harness = Harness()
    harness.add(agent := bot.agent(), policy=Rules(write=SOMEONE_ELSE))
    harness.add(bot.agent("lead"), **peers("support", "far"))
    harness.peer("far", AGENT)

    @harness.workflow
    async def function():
        await agent.run("pay")

    deployment = outlast_deploy(harness)
    starter, other = holder(deployment), holder(deployment)
    if how == "message":
        starter.send(AGENT, "pay")
    elif how == "retry":
        other.retry(starter.wait(starter.start("support", how).run_id).run_id)
    elif how == "steer":
        starter.steer(other.start("support", "pay").run_id, "pay")
        other = holder(deployment)
    elif how == "fork":
        source = starter.wait(starter.start("support", "pay").run_id)
        other.fork(source.run_id, turn=0)
        other.cancel(source.run_id)
        other = holder(deployment)
    elif how == "peer":
        other.wait(other.send(AGENT, "hi").run_id)
        starter.start("lead", how)
    else:
        starter.start(*{"run": ("support", "pay"), "delegate": ("lead", how), "function": (how,)}[how])
    deployment.drain()
    [approval] = deployment.client.approvals()

    assert refuses(starter, approval) and (how != "retry" or refuses(other, approval))
    deployment.client.approve(approval.run_id, approval.signal)
    deployment.drain()
    assert bot.ran == [("refund", 1)]


@pytest.mark.parametrize(("groups", "ran"), [((), []), (["finance"], [("refund", 500)])])
def test_an_edit_cannot_get_round_a_group(deploy, groups, ran):
    shop = Shop(call("refund", amount=5))
    deployment = deploy(shop.agent(), policy=lambda call: FINANCE if call.arguments["amount"] > 100 else "ask")
    [approval] = run(deployment).approvals
    holder(deployment, *groups).edit(approval.run_id, approval.signal, {"amount": 500})
    deployment.drain()

    assert shop.ran == ran
    assert ran or "a key in the group finance" in shop.results[-1].content


@pytest.mark.parametrize(("rule", "status"), [(FINANCE, 403), (SOMEONE_ELSE, 403), (Ask("<b>Why</b>"), 200)])
def test_nor_can_a_link(deploy, approver, rule, status):  # noqa: F811
    options = {"webhook_url": approver.url, "webhook_secret": SECRET}
    deployment = deploy(Shop(call("refund", amount=1)).agent(), policy=Rules(write=rule), options=options)
    run(deployment)
    [data], http = approver.received, httpx2.Client(transport=deployment.transport)
    page = http.get(data["link"]).text

    assert (data["reason"], "<b>Why" in page, 'value="approve"' in page) == (rule.reason, False, status == 200)
    assert http.post(data["link"].replace("?", "/form?"), data=APPROVE).status_code == status
    assert http.post(data["link"], json=APPROVE).status_code == status


@pytest.mark.parametrize("terms", [{"group": ""}, {"group": "a b"}, {"timeout": 0}, {"timeout": float("inf")}])
def test_bad_terms_are_refused(terms):
    with pytest.raises(ValueError, match=next(iter(terms))):
        Ask("Why.", **terms)


def test_the_commands(deploy, monkeypatch):
    deployment = deploy(Shop(call("refund", amount=1)).agent(), policy=Rules(write=FINANCE))
    cli = commands(deployment, monkeypatch)
    told = cli("run", "support", "hi", input="a\n", exits=3, stream="stderr")
    assert "The policy says: Over $100." in told and "a key in the group finance" in told

    [approval] = cli("approvals", "list", "--json")
    deployment.api_key = cli("keys", "create", "--role=approver", "--group", "finance", "--json")["key"]
    cli("approvals", "approve", approval["run_id"], "--on-behalf-of", "Ann")
    assert "Ann" in cli("runs", "events", approval["run_id"])


def test_a_run_that_is_erased_while_a_decision_looks_for_its_starters_is_not_found(deploy, monkeypatch, sql):
    deployment = deploy(Shop(call("refund", amount=1)).agent(), policy=Rules(write=SOMEONE_ELSE))
    [approval], other, read = run(deployment).approvals, holder(deployment), history.read

    def erasing(*arguments):
        sql("DELETE FROM outlast.runs")
        return read(*arguments)

    monkeypatch.setattr(history, "read", erasing)
    with pytest.raises(ApiError) as raised:
        other.approve(approval.run_id, approval.signal)
    assert raised.value.status == 404
