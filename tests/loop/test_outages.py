import random
import socket
from datetime import timedelta

import httpx2
import psycopg
import pytest
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelHTTPError, ModelRateLimitError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from outlast import ApiError, Rules
from tests.agents.bot import AGENT, Bot
from tests.loop.shop import Shop
from tests.scripted import Script, call, run, stored_results

HOUR = 3600
PRICED = {"prices": {"function:respond": {"input": 15, "output": 75}, "gpt-4o": {"input": 15, "output": 75}}}


class Down:
    """A reply, or a `deps` factory, that raises while it has an error."""

    def __init__(self, error):
        self.error = error

    def __call__(self, _):
        if self.error:
            raise self.error
        return "back"


def wrapped(cause):
    error = RuntimeError("could not connect")
    error.__cause__ = cause
    return error


def pauses(deployment, run_id):
    return [event.retry_after for event in deployment.client.events(run_id) if "waiting_for" in event.model_extra]


@pytest.mark.parametrize("status", [409, 429, 500, 503])
def test_an_outage_costs_only_time(deploy, status):
    down = Down(ModelHTTPError(status, "m"))
    deployment = deploy(Script(down).agent(), settings=PRICED, usage_limits={"request_limit": 1})
    client, began = deployment.client, deployment.now
    run_id = client.start("support", "hi").run_id
    deployment.advance(HOUR)

    waiting = client.get(run_id).waiting
    assert (waiting.reason, str(status) in waiting.cause, waiting.since) == ("outage", True, began)
    assert deployment.now - timedelta(seconds=1) < waiting.retry_at <= deployment.now + timedelta(seconds=300)
    assert {(row.cost_usd_micros, row.input_tokens) for row in client.ledger()} == {(0, 0)}
    assert all(150 <= pause <= 300 for pause in pauses(deployment, run_id)[8:])
    down.error = None
    done = client.wait(run_id)
    assert (done.output, done.waiting, done.usage.requests) == ("back", None, 1)


def test_a_refused_connection_is_waited_out_for_nothing(deploy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, http = f"http://127.0.0.1:{closed.getsockname()[1]}", httpx2.AsyncClient(trust_env=False)
        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="unused", http_client=http))
        deployment = deploy(Agent(model, name="support"), settings=PRICED)
        run_id = deployment.client.start("support", "hi").run_id
        deployment.advance(120)

    assert deployment.client.get(run_id).waiting.reason == "outage"
    assert {(row.status, row.cost_usd_micros) for row in deployment.client.ledger()} == {("refused", 0)}


def test_runs_that_are_told_when_to_come_back_do_not_all_come_at_once(deploy):
    deployment = deploy(Script(Down(ModelRateLimitError("m", "slow down", retry_after=600))).agent())
    ids = [deployment.client.start("support", "hi").run_id for _ in range(20)]
    deployment.drain()
    first = [pauses(deployment, id)[0] for id in ids]

    assert min(first) >= 600
    assert len({int(pause) for pause in first}) > 5


@pytest.mark.parametrize(
    ("profile", "error", "requests"),
    [
        ({"outage_timeout": 0}, ModelHTTPError(503, "m"), 4),
        ({"model_recovery": {"max_attempts": 2}}, ModelHTTPError(503, "m"), 2),
        ({}, ModelHTTPError(499, "m"), 4),
        ({}, TimeoutError(), 4),
        ({}, ModelHTTPError(504, "m"), 4),
        ({}, ModelHTTPError(501, "m"), 1),
        ({}, ModelHTTPError(429, "m", "Request too large for m"), 1),
        ({}, ModelHTTPError(401, "m"), 1),
    ],
)
def test_what_may_have_cost_has_a_few_attempts_and_what_is_final_has_one(deploy, profile, error, requests):
    script = Script(Down(error))

    assert (run(deploy(script.agent(), **profile)).status, len(script.requests)) == ("failed", requests)


def test_a_run_may_narrow_how_long_it_waits_and_fails_then(deploy):
    deployment = deploy(Script(Down(ModelHTTPError(503, "m"))).agent(), outage_timeout=timedelta(hours=1))
    with pytest.raises(ApiError, match="outage_timeout"):
        deployment.client.start("support", "hi", outage_timeout=2 * HOUR)
    failed = run(deployment, outage_timeout=600)

    assert (failed.failure.code, failed.waiting) == ("model_unavailable", None)
    assert 600 <= (failed.ended_at - failed.created_at).total_seconds() < 603


def test_a_named_agent_keeps_its_inbox_and_says_why(deploy):
    down = Down(ModelHTTPError(503, "m"))
    bot = Bot(first=[down])
    deployment = deploy(bot.agent())
    for text in ("first", "second", "third"):
        deployment.client.send(AGENT, text)
    deployment.advance(HOUR)
    agent = deployment.client.agent(AGENT)
    assert (agent.held, agent.waiting.reason) == (2, "outage")
    down.error = None
    deployment.advance(600)

    replies = [m["parts"][0]["content"] for m in deployment.client.agent_messages(AGENT) if m["kind"] == "response"]
    assert replies == ["back", "re: second", "re: third"]


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("error", [psycopg.OperationalError("restarting"), wrapped(ConnectionResetError())])
def test_an_approved_call_is_made_once_its_deps_are_back(deploy, error, chain):
    shop, deps = Shop(call("refund", amount=1)), Down(None)
    deployment = deploy(shop.agent(), deps=deps, policy=Rules(write="ask"), options={"chain": chain})
    waiting = run(deployment)
    deps.error = error
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    deployment.crash_next("tool")
    deployment.advance(HOUR)
    assert (shop.ran, deployment.client.get(waiting.run_id).waiting.reason) == ([], "outage")
    deps.error = None

    assert (deployment.client.wait(waiting.run_id).status, shop.ran) == ("completed", [("refund", 1)])


def test_a_call_that_is_waiting_is_not_made_after_an_interrupt(deploy):
    deps = Down(None)

    def refund_as_the_database_goes(messages):
        deps.error = ConnectionError()
        return call("refund", amount=1)

    bot = Bot(pay=[refund_as_the_database_goes])
    deployment = deploy(bot.agent(), deps=deps)
    deployment.client.send(AGENT, "pay")
    deployment.advance(60)
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    deps.error = None
    deployment.advance(600)

    assert (bot.ran, deployment.client.agent(AGENT).last_answer) == ([], "re: stop")


def test_a_connection_error_in_a_tools_body_is_its_result(deploy):
    agent, tries = Script(call("pay")).agent(), []

    @agent.tool_plain
    def pay():
        tries.append(1)
        raise ConnectionError

    deployment = deploy(agent)

    assert ([part["outcome"] for part in stored_results(deployment, run(deployment))], tries) == (["failed"], [1])


def test_an_output_function_that_fails_is_not_taken_for_an_outage(deploy):
    sent = []

    def send(text: str) -> str:
        sent.append(text)
        raise TimeoutError

    shop = Shop([call("final_result", text="hi"), call("lookup")])

    assert (run(deploy(shop.agent(output_type=send))).status, len(sent)) == ("failed", 4)


def test_a_stream_that_has_opened_may_be_billed(deploy):
    async def break_off(messages, info):
        yield ""
        raise ModelHTTPError(503, "m")

    deployment = deploy(Agent(FunctionModel(stream_function=break_off), name="support"))

    assert run(deployment, stream=True).status == "failed"
    assert [row.status for row in deployment.client.ledger()] == ["failed"] * 4


def its_own_cause():
    error = ValueError()
    error.__cause__ = error
    return error


@pytest.mark.parametrize(
    "error", [psycopg.errors.InvalidPassword(), ExceptionGroup("", [KeyError(), TimeoutError()]), its_own_cause()]
)
def test_a_final_error_in_deps_is_not_waited_out(deploy, error):
    failed = run(deploy(Script().agent(), deps=Down(error)))

    assert (failed.status, failed.ended_at) == ("failed", failed.created_at)


def test_a_wait_honours_a_services_retry_after_and_shows_no_credentials(deploy):
    request = httpx2.Request("GET", "http://bob:hunter2@127.0.0.1/orders?page=2&api_key=hunter3")
    response = httpx2.Response(429, headers={"retry-after": "600"}, request=request)
    error = httpx2.HTTPStatusError(f"{request.url} refused Bearer hunter4", request=request, response=response)
    deployment = deploy(Script().agent(), deps=Down(error))
    run_id = deployment.client.start("support", "hi").run_id
    deployment.drain()

    cause = deployment.client.get(run_id).waiting.cause
    assert cause == "HTTPStatusError: http://***@127.0.0.1/orders?page=2&api_key=*** refused Bearer ***"
    assert pauses(deployment, run_id)[0] >= 600


def test_calls_that_wait_side_by_side_each_back_off_alone(deploy):
    deps = Down(None)

    def look_as_the_database_goes(messages):
        deps.error = ConnectionError()
        return [call("lookup") for _ in range(6)]

    deployment = deploy(Shop(look_as_the_database_goes).agent(), deps=deps, loop_guard=False)
    run_id = deployment.client.start("support", "hi").run_id
    deployment.advance(2)

    assert len(pauses(deployment, run_id)) == 12
    assert max(pauses(deployment, run_id)) <= 4


def test_a_bucket_that_is_down_before_a_step_begins_costs_only_time(deploy, monkeypatch):
    deployment = deploy(Script().agent())
    started = deployment.client.start("support", random.Random(0).randbytes(100_000).hex())

    def down(*_):
        raise ConnectionError

    with monkeypatch.context() as patched:
        patched.setattr(type(deployment._engine.codec.blobs), "get", down)
        deployment.advance(1800)

    assert deployment.client.wait(started.run_id).output == "done"
