import pytest
from pydantic_ai import Agent, ModelResponse, TextPart
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel

from outlast import ApiError, Harness, Rules
from tests.agents.bot import AGENT, Bot, fail, ops, tell, texts
from tests.loop.test_outages import Down
from tests.scripted import call

HOUR = 3600


@pytest.mark.parametrize("calls", [0, 1])
@pytest.mark.parametrize("status", [401, 503])
def test_an_agent_that_cannot_work_parks_and_then_answers_all_in_order(deploy, status, calls):
    down = Down(ModelHTTPError(status, "m"))
    bot = Bot(a=[*[call("refund", amount=1)] * calls, down])
    deployment = deploy(bot.agent(), outage_timeout=0)
    parked = tell(deployment, "a", "b", "c")
    deployment.advance(2 * HOUR)
    down.error = None
    deployment.crash_next("setup")
    deployment.advance(HOUR)
    agent = deployment.client.agent(AGENT)

    assert (parked.status, parked.waiting.reason, str(status) in parked.waiting.cause) == ("parked", "outage", True)
    assert (texts(deployment), len(bot.ran)) == (["a", "back", "b", "re: b", "c", "re: c"], calls)
    assert (agent.status, agent.waiting, agent.last_error, agent.segments) == ("idle", None, None, 3)
    assert len(ops(deployment)) < 15


@pytest.mark.parametrize("how", ["raised", "next hour"])
def test_a_spent_tenant_budget_parks_an_op_midway(deploy, how):
    delivered = []
    bot = Bot(a=[call("refund", amount=1)])
    deployment = deploy(bot.agent(), policy=Rules(write="ask"), deliver=lambda each: delivered.append(each.text))
    client = deployment.client
    [approval] = tell(deployment, "a", "b", tenant="acme").approvals
    client.set_budget("hour", tenant="acme", tokens=5)
    client.set_budget("run", tenant="acme", tokens=1_000_000)  # which has no period to wait out
    client.approve(approval.run_id, approval.signal)
    deployment.drain()
    parked = client.agent(AGENT, tenant="acme")
    assert (parked.status, parked.waiting.reason, parked.waiting.retry_at.minute) == ("parked", "budget", 0)
    if how == "next hour":
        deployment.advance(HOUR)
        assert client.agent(AGENT, tenant="acme").status == "parked"
    client.set_budget("hour", tenant="acme", tokens=1_000_000)
    deployment.drain()

    assert (delivered, len(bot.ran)) == (["re: a", "re: b"], 1)


def test_a_budget_that_is_raised_just_as_an_op_meets_it_is_not_missed(deploy):
    deployment = deploy(Bot().agent())
    client = deployment.client
    client.set_budget("month", tenant="acme", tokens=0)
    op = client.send(AGENT, "a", tenant="acme").run_id
    while "bound_reached" not in [event.type for event in client.events(op)]:
        deployment.step()
    client.set_budget("month", tenant="acme", tokens=1_000_000)
    deployment.drain()

    assert client.agent(AGENT, tenant="acme").last_answer == "re: a"


def test_messages_outlast_a_deploy_that_lacks_their_kind(deploy):
    deployment = deploy(Bot().agent())
    deployment.client.send(AGENT, "a")
    for name in ("other", "support"):
        (harness := Harness()).add(Bot().agent(name))
        deployment.redeploy(harness)
        deployment.advance(HOUR)

    assert texts(deployment) == ["a", "re: a"]


def test_what_a_failed_op_did_stays_in_the_conversation(deploy):
    bot = Bot(a=[call("refund", amount=1), fail])
    deployment = deploy(bot.agent())
    tell(deployment, "a", "b")

    assert texts(deployment) == ["a", "b", "re: b"]
    assert "refunded 1" in repr(bot.requests[-1])


def test_only_an_agents_latest_op_can_be_retried(deploy):
    down = Down(KeyError("a bug"))
    bot = Bot(a=[down], b=[call("refund", amount=1), down])
    deployment = deploy(bot.agent())
    client, failed = deployment.client, tell(deployment, "a", "b").last_error.run_id
    down.error = None
    with pytest.raises(ApiError, match="send it a message"):
        client.retry(ops(deployment)[0].run_id)
    assert client.retry_all(dry_run=True).matched == 1
    retry = client.retry(failed)
    agent = client.wait_for_agent(AGENT)

    assert (retry.retry_of, client.retry(failed).run_id) == (failed, retry.run_id)
    assert (agent.last_answer, agent.last_error, len(bot.ran)) == ("back", None, 1)


def test_resuming_a_parked_agent_tries_at_once(deploy):
    down = Down(ModelHTTPError(401, "m"))
    deployment = deploy(Bot(a=[down]).agent())
    tell(deployment, "a")
    down.error = None
    deployment.client.control(AGENT, "resume")
    deployment.drain()

    assert deployment.client.agent(AGENT).last_answer == "back"


def test_a_reply_that_a_days_budget_cut_short_is_given_whole_the_next_day(deploy, sql):
    def respond(messages, info):
        fits = (info.model_settings or {}).get("max_tokens", 2000) >= 2000
        return ModelResponse([TextPart("whole" if fits else "wh")], finish_reason="stop" if fits else "length")

    deployment = deploy(Agent(FunctionModel(respond), name="support"))
    tell(deployment, "a", tenant="acme")
    sql("UPDATE outlast.spending SET tokens = 18500")
    deployment.client.set_budget("day", tenant="acme", tokens=20_000)
    assert tell(deployment, "b", tenant="acme").status == "parked"
    deployment.advance(24 * HOUR)

    messages = deployment.client.agent_messages(AGENT, tenant="acme")
    assert [message["parts"][0]["content"] for message in messages] == ["a", "whole", "b", "whole"]


@pytest.mark.parametrize("calls", [0, 1])
def test_an_interrupt_stops_the_message_that_parked(deploy, calls):
    down = Down(ModelHTTPError(401, "m"))
    bot = Bot(a=[*[call("lookup")] * calls, lambda _: down(_) and call("refund", amount=1)])
    deployment = deploy(bot.agent())
    assert tell(deployment, "a").status == "parked"
    down.error = None
    tell(deployment, "stop", urgency="interrupt")

    assert (texts(deployment), len(bot.ran)) == (["a", "stop", "re: stop"], calls)


@pytest.mark.parametrize("failing", ["model", "deps"])
def test_two_failures_in_a_row_that_may_not_be_the_messages_park_the_agent(deploy, failing):
    model, deps = (
        Down(ModelHTTPError(504, "m") if failing == "model" else None),
        Down(KeyError() if failing == "deps" else None),
    )
    deployment = deploy(Bot(a=[model], b=[model], c=[model]).agent(), deps=deps)
    assert tell(deployment, "a", "b", "c").status == "parked"
    model.error = deps.error = None
    deployment.advance(HOUR)

    assert texts(deployment) == ["a", "b", "back", "c", "back"]


def test_a_403_for_what_a_message_says_does_not_park(deploy):
    deployment = deploy(Bot(a=[Down(ModelHTTPError(403, "m", "Your input was flagged."))]).agent())

    assert tell(deployment, "a", "b").last_answer == "re: b"


def test_an_agents_history_leaves_room_in_its_budget(deploy):
    deployment = deploy(Bot().agent(), budget_tokens=5000)

    assert tell(deployment, *(str(number) * 600 for number in range(6)), "hi").last_answer == "re: hi"
