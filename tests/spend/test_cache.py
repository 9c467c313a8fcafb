import logging
from datetime import timedelta

import pytest
from pydantic_ai import Agent, ModelHTTPError, ModelResponse, TextPart
from pydantic_ai.models.test import TestModel as Streaming

from outlast import Harness, Rules
from tests.api.test_access import client_with
from tests.engine.toy import until
from tests.scripted import call, event_types, run
from tests.spend.billing import Billed, side_by_side, statuses
from tests.spend.test_ledger import failing


def hits(deployment, done):
    events = deployment.client.events(done.run_id)
    return [getattr(event, "cache_hit", False) for event in events if event.type == "turn_completed"]


def test_it_is_off_by_default(deploy):
    deployment = deploy((model := Billed()).agent())
    run(deployment), run(deployment)

    assert len(model.requests) == 2


def test_a_hit_costs_nothing_and_still_goes_through_policy_and_tools(deploy):
    deployment = deploy((model := Billed(call("look"))).agent(), response_cache=True, policy=Rules(write="ask"))
    client, signals = deployment.client, []
    for _ in range(2):
        [approval] = run(deployment).approvals
        client.approve(approval.run_id, approval.signal)
        done = client.wait(approval.run_id)
        signals.append(approval.signal)

    assert (done.output, hits(deployment, done), len(model.requests)) == ("done", [True, True], 2)
    assert (done.usage.requests, done.usage.input_tokens, statuses(deployment, run_id=done.run_id)) == (0, 0, [])
    assert signals[0] == signals[1]
    assert "tool_completed" in event_types(deployment, done)


def test_a_hit_is_streamed(deploy):
    deployment = deploy(Agent(Streaming(custom_output_text="a b c"), name="support"), response_cache=True)
    first, second = run(deployment, stream=True), run(deployment, stream=True)

    assert (second.output, hits(deployment, second)) == (first.output, [True])


@pytest.mark.parametrize(
    "change",
    [
        {"name": "another"},
        {"temperature": 0.5},
        {"tools": [lambda: 1]},
        {"instructions": "Be brief."},
        {"namespace": "v2"},
        {"start": {"max_output_tokens": 50}},
        {"start": {"input": "bye"}},
        {"start": {"tenant": "acme"}},
    ],
    ids=lambda change: "-".join(change.get("start", change)),
)
def test_any_difference_in_the_request_is_a_miss(outlast_deploy, change):
    model = Billed()

    def harness(name="priced", temperature=None, namespace="", start=None, **options):
        made = Harness(temperature=temperature)
        made.add(Agent(model.model(name), name="support", **options), response_cache={"namespace": namespace})
        return made

    deployment = outlast_deploy(harness())
    run(deployment)
    deployment.redeploy(harness(**change))

    assert [hits(deployment, run(deployment, **change.get("start", {}))) for _ in range(2)] == [[False], [True]]


@pytest.mark.parametrize(("scope", "requests"), [("tenant", 4), ("shared", 1)])
def test_tenants_share_only_when_told_to(deploy, scope, requests):
    deployment = deploy((model := Billed()).agent(), response_cache={"scope": scope})
    acme = client_with(deployment, "caller", "acme")
    for _ in range(2):
        acme.wait(acme.start("support", "hello", tenant="other").run_id)
        for declared in ("acme", "other", None):
            run(deployment, tenant=declared)

    assert len(model.requests) == requests


def test_the_budget_is_checked_first_and_its_cap_is_not_in_the_key(deploy):
    deployment = deploy(Billed().agent(), response_cache=True)
    run(deployment)

    assert hits(deployment, run(deployment, budget_tokens=2000)) == [True]
    assert run(deployment, budget_tokens=1).stop == "budget_exceeded"


def test_an_old_entry_is_a_miss_and_is_deleted(deploy, sql):
    deployment = deploy(Billed().agent(), response_cache={"max_age": 60})
    run(deployment)
    deployment.advance(59)
    assert hits(deployment, run(deployment)) == [True]
    deployment._clock.set(deployment.now + timedelta(seconds=2))  # with no sweep
    assert hits(deployment, run(deployment)) == [False]
    deployment.advance(61)
    assert sql("TABLE outlast.answers") == []


@pytest.mark.parametrize(
    ("name", "reply"),
    [("no id!", "hi"), ("priced", "x" * 2000), ("priced", ModelResponse([TextPart("hal")], finish_reason="length"))],
)
def test_what_cannot_be_trusted_again_is_not_stored(deploy, sql, name, reply):
    agent = Agent(Billed(reply).model(name), name="support")
    run(deploy(agent, response_cache=True, settings={"max_result_bytes": 1000}))

    assert sql("SELECT count(payload) FROM outlast.answers") == [(0,)]


@pytest.mark.parametrize(
    "damage", ["UPDATE outlast.answers SET payload = 'junk'", "ALTER TABLE outlast.answers RENAME TO gone"]
)
def test_a_broken_cache_is_a_miss_with_a_warning(deploy, sql, caplog, damage):
    deployment = deploy(Billed("the answer").agent(), response_cache=True)
    run(deployment)
    sql(damage)
    done = run(deployment)

    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert (done.output, hits(deployment, done), warning.msg) == ("the answer", [False], "the cache failed")


def test_twenty_runs_at_once_make_one_request(deploy, sql):
    def once_the_others_wait(messages):
        until(lambda: sql("SELECT count(*) FROM outlast.events WHERE type = 'turn_postponed'") == [(19,)])
        return "shared"

    deployment = deploy((model := Billed(once_the_others_wait)).agent(), response_cache=True)
    started = [deployment.client.start("support", "hello") for _ in range(20)]
    with side_by_side(deployment, 20):
        deployment.advance(5)

    assert [deployment.client.get(each.run_id).output for each in started] == ["shared"] * 20
    assert (len(model.requests), statuses(deployment)) == (1, ["ok"])


@pytest.mark.parametrize("fate", ["lost", "cancelled", "failed"])
def test_the_others_go_on_whatever_becomes_of_the_run_that_is_asking(deploy, fate):
    model = Billed(failing(ModelHTTPError(400, "m"), times=fate == "failed"))
    deployment = deploy(model.agent(), response_cache=True)
    client = deployment.client
    if fate != "failed":
        deployment.crash_next("model")
    first, *others = (client.start("support", "hello") for _ in range(3))
    deployment.drain()
    if fate == "cancelled":
        client.cancel(first.run_id)

    assert [client.wait(each.run_id).output for each in others] == ["done"] * 2
    assert len(model.requests) == 2


def test_an_entry_goes_with_the_run_that_it_came_from(deploy):
    deployment = deploy(Billed().agent(), response_cache=True)

    assert deployment.client.erase_run(run(deployment).run_id).cache_entries_deleted == 1
    assert hits(deployment, run(deployment)) == [False]
