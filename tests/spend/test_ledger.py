from datetime import UTC, datetime, timedelta

import pytest
from pydantic_ai import Agent, ModelHTTPError, ModelResponse, RequestUsage, RunContext, TextPart
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as Streaming

from outlast import ApiError
from outlast_functions import sweeper
from tests.scripted import call, run
from tests.spend.billing import COST, PRICES, TOKENS, Billed, statuses


def failing(error, times=1):
    errors = [error] * times

    def reply(messages):
        if errors:
            raise errors.pop()
        return "done"

    return reply


@pytest.mark.parametrize("chain", [False, True])
def test_each_request_has_one_row_with_its_tokens_and_cost(deploy, chain):
    deployment = deploy(Billed(call("look")).agent(), settings=PRICES, options={"chain": chain})
    done = run(deployment, tenant="acme")

    rows = list(deployment.client.ledger(run_id=done.run_id))
    assert [
        (r.tenant, r.kind, r.model, r.status, r.input_tokens, r.output_tokens, r.cost_usd_micros) for r in rows
    ] == [("acme", "support", "function:priced", "ok", 20, 10, COST)] * 2
    assert all(row.latency_ms is not None for row in rows)
    assert (done.cost_usd_micros, done.unpriced) == (2 * COST, 0)


def test_a_published_price_is_used_and_cached_tokens_cost_less(deploy):
    class Claude(FunctionModel):
        system = "anthropic"

    def respond(messages, info):
        usage = RequestUsage(input_tokens=1000, cache_read_tokens=900, output_tokens=100)
        return ModelResponse([TextPart("hi")], usage=usage, provider_name="anthropic")

    deployment = deploy(Agent(Claude(respond, model_name="claude-haiku-4-5"), name="support"))
    deployment.crash_next("model")
    run(deployment)

    lost, ok = deployment.client.ledger()
    assert ok.cost_usd_micros == 100 * 1 + 90 + 100 * 5
    assert lost.cost_usd_micros == lost.input_tokens * 2 + 8192 * 5  # as if it were all written to the cache


@pytest.mark.parametrize(("name", "stored"), [("free", "function:free"), ("<b> é", "unknown")])
def test_a_model_with_no_price_is_flagged_and_an_odd_id_is_not_stored(deploy, name, stored):
    deployment = deploy(Agent(Billed().model(name), name="support"), settings=PRICES)
    done = run(deployment)

    [total] = deployment.client.usage()
    assert (total.model, total.cost_usd_micros, total.unpriced) == (stored, None, 1)
    assert (done.cost_usd_micros, done.unpriced) == (None, 1)


@pytest.mark.parametrize(
    ("error", "status", "has_prompt", "reply"),
    [
        (ModelHTTPError(429, "m"), "rate_limited", False, 0),
        (ModelHTTPError(500, "m"), "refused", False, 0),
        (ModelHTTPError(408, "m"), "failed", True, 0),
        (TimeoutError(), "failed", True, 8192),
    ],
)
def test_a_failed_attempt_counts_at_what_it_may_have_cost(deploy, error, status, has_prompt, reply):
    deployment = deploy(Billed(failing(error)).agent(), settings=PRICES)
    run(deployment)

    failed, ok = deployment.client.ledger()
    assert (failed.status, failed.input_tokens > 20, failed.output_tokens) == (status, has_prompt, reply)
    assert (failed.cost_usd_micros, ok.status) == (2 * failed.input_tokens + 10 * reply, "ok")


@pytest.mark.parametrize("chain", [False, True])
def test_an_attempt_whose_worker_was_lost_stays_at_its_estimate(deploy, chain):
    def crash_once(messages):
        if len(model.requests) == 2:
            deployment.crash_next("model")
        return "done"

    model = Billed(call("look"), crash_once)
    deployment = deploy(model.agent(), settings=PRICES, options={"chain": chain})
    run(deployment)
    deployment.advance(60)

    assert statuses(deployment) == ["ok", "lost", "ok"]
    [total] = deployment.client.usage(by=[])
    assert (total.requests, total.estimated, total.output_tokens) == (len(model.requests), 1, 8192 + 20)


def test_a_worker_that_comes_back_replaces_a_lost_rows_estimate(deploy):
    async def ask(context: RunContext) -> str:
        def outlive_the_run(messages):
            deployment.client.cancel(context.run_id)
            sweeper.handle(deployment._engine)
            return "too late"

        return (await Agent(Billed(outlive_the_run).model()).run("hi")).output

    deployment = deploy(Billed(call("ask")).agent(tools=[ask]))
    run(deployment)

    assert statuses(deployment) == ["ok", "ok"]


def test_each_member_of_a_fallback_has_its_own_row(deploy):
    down = Billed(failing(ModelHTTPError(503, "m"))).model("down")
    deployment = deploy(Agent(FallbackModel(down, Billed().model()), name="support"))
    run(deployment)

    assert [(row.model, row.status) for row in deployment.client.ledger()] == [
        ("function:down", "refused"),
        ("function:priced", "ok"),
    ]


def test_a_streamed_request_is_counted(deploy):
    deployment = deploy(Agent(Streaming(), name="support"))
    done = run(deployment, stream=True)

    [row] = deployment.client.ledger()
    assert (row.status, row.output_tokens) == ("ok", done.usage.output_tokens)


def test_a_model_that_reports_no_usage_counts_at_the_estimate_even_if_its_class_is_new(deploy):
    async def ask() -> str:
        class Silent(Model):
            model_name = system = "silent"

            async def request(self, messages, model_settings, model_request_parameters):
                return ModelResponse([TextPart("hm")])

        return (await Agent(Silent()).run("hi")).output

    deployment = deploy(Billed(call("ask")).agent(tools=[ask]))
    run(deployment)

    assert statuses(deployment) == ["ok", "unreported", "ok"]


@pytest.mark.parametrize("shares_usage", [False, True])
def test_an_agent_inside_a_tool_is_counted_once(deploy, shares_usage):
    async def ask(context: RunContext) -> str:
        return (await Agent(Billed().model()).run("hi", usage=context.usage if shares_usage else None)).output

    deployment = deploy(Billed(call("ask")).agent(tools=[ask]), settings=PRICES)
    deployment.crash_next("tool")
    run(deployment)

    assert statuses(deployment) == ["ok"] * 4  # the lost attempt's request had been settled


def test_a_model_outside_a_step_is_left_alone(deploy):
    agent = Billed().agent()
    deployment = deploy(agent)
    run(deployment)
    agent.run_sync("hi")

    assert statuses(deployment) == ["ok"]


def test_usage_is_summed_by_tenant_kind_model_and_day(deploy):
    deployment = deploy(Billed().agent(), settings=PRICES)
    client, today = deployment.client, deployment.now.astimezone(UTC).date()
    for tenant in ("a", "a", "b"):
        run(deployment, tenant=tenant)
    deployment.advance(timedelta(days=1))
    run(deployment, tenant="a")
    tomorrow = today + timedelta(days=1)

    assert [(t.day, t.tenant, t.kind, t.requests, t.cost_usd_micros) for t in client.usage()] == [
        (today, "a", "support", 2, 2 * COST),
        (today, "b", "support", 1, COST),
        (tomorrow, "a", "support", 1, COST),
    ]
    assert [(t.tenant, t.input_tokens + t.output_tokens) for t in client.usage(["tenant"])] == [
        ("a", 3 * TOKENS),
        ("b", TOKENS),
    ]
    assert [t.requests for t in client.usage([], until=tomorrow)] == [3]
    assert [t.requests for t in client.usage([], since=deployment.now, model="function:priced")] == [1]
    assert [len(list(client._pages(path, limit=1))) for path in ("/v1/usage", "/v1/ledger")] == [3, 4]
    assert list(client.usage(since=datetime.max)) == []
    with pytest.raises(ApiError, match=r"query\.by"):
        list(client.usage(["week"]))


def test_the_ledger_is_listed_by_time_though_its_ids_have_gaps_and_are_a_little_out_of_order(deploy, sql):
    deployment = deploy(Billed().agent())
    client, times = deployment.client, [deployment.now + timedelta(minutes=n * 5 - n % 3 * 7) for n in range(40)]
    assert list(client.ledger(since=times[0], until=times[-1])) == []
    for n, at in enumerate(times):
        columns = "id, at, input_tokens, output_tokens, attempt, number, run_id, task, kind, model"
        values = "%s, %s, 1, 1, 1, %s, 'run', 'turn', 'support', 'm'"
        sql(f"INSERT INTO outlast.ledger ({columns}) OVERRIDING SYSTEM VALUE VALUES ({values})", n * n + 1, at, n)

    for edge in times:
        assert [row.at for row in client.ledger(since=edge)] == [at for at in times if at >= edge]
        assert [row.at for row in client.ledger(until=edge)] == [at for at in times if at < edge]


@pytest.mark.parametrize("tokens", [None, 0])
@pytest.mark.parametrize("hook", ["input_factory", "precheck"])
def test_a_request_made_while_a_run_is_prepared_is_metered(deploy, hook, tokens):
    helper = Billed()

    async def ask(*_):
        return (await Agent(helper.model("helper")).run("What shall I ask?")).output

    profile = {"input_factory": ask} if hook == "input_factory" else {"heartbeat": {"every": 60, "precheck": ask}}
    deployment = deploy(Billed().agent(), **profile)
    deployment.client.set_budget("day", tenant="acme", tokens=tokens)
    if hook == "input_factory":
        deployment.client.start("support", tenant="acme")
    else:
        deployment.client.control("support/a", "set_heartbeat", heartbeat="profile", tenant="acme")
    deployment.advance(61)

    models = [row.model for row in deployment.client.ledger()]
    assert (models, len(helper.requests)) == (([], 0) if tokens == 0 else (["function:helper", "function:priced"], 1))


def test_a_response_that_is_polled_for_is_booked_once(deploy):
    def respond(messages, info):
        polls.append(len(polls))
        state, usage = "complete" if polls[2:] else "suspended", RequestUsage(input_tokens=9, output_tokens=polls[-1])
        return ModelResponse([TextPart("done")], usage=usage, provider_response_id="job", state=state)

    polls, deployment = [], deploy(Agent(FunctionModel(respond), name="support"))

    assert (run(deployment).output, polls) == ("done", [0, 1, 2])
    assert [(row.input_tokens, row.output_tokens, row.estimated) for row in deployment.client.ledger()] == [
        (9, 2, False)
    ]


def test_a_lost_request_is_shown_as_an_estimate(deploy):
    deployment = deploy(Billed().agent())
    deployment.crash_next("model")
    run(deployment)

    assert [row.estimated for row in deployment.client.ledger()] == [True, False]
