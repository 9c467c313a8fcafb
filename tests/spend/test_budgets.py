import asyncio
import itertools
from collections import Counter
from datetime import timedelta

import pytest
from pydantic_ai import Agent, BinaryContent, ModelResponse, RunContext, TextPart

from outlast import ApiError
from tests.api.test_access import client_with
from tests.scripted import call, event_types, run
from tests.spend.billing import COST, PRICES, TOKENS, Billed, side_by_side, spent, statuses

NEXT_TRANSACTION = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"


def plain(model):
    return model.agent(tools=[])


@pytest.mark.parametrize("cap", [{"tokens": 5}, {"cost_usd_micros": 5}])
@pytest.mark.parametrize("per", ["run", "hour", "day", "month"])
def test_a_request_that_does_not_fit_is_not_sent(deploy, per, cap):
    deployment = deploy((model := Billed()).agent(), settings=PRICES)
    deployment.client.set_budget(per, tenant="acme", **cap)
    refused = run(deployment, tenant="acme")

    assert (refused.status, refused.stop, model.requests, statuses(deployment)) == (
        "stopped",
        "budget_exceeded",
        [],
        [],
    )
    assert run(deployment, tenant="other").status == "completed"


def test_a_period_starts_afresh_and_a_budget_counts_what_came_before_it(deploy):
    deployment = deploy(plain(Billed()), max_output_tokens=10)
    client = deployment.client
    for _ in range(3):
        run(deployment, tenant="acme")
    client.set_budget("hour", tenant="acme", tokens=3 * TOKENS)

    assert [budget.spent_tokens for budget in client.budgets()] == [3 * TOKENS]
    assert run(deployment, tenant="acme").stop == "budget_exceeded"
    deployment.advance(timedelta(hours=1))
    assert run(deployment, tenant="acme").stop == "completed"


def test_a_default_holds_for_each_tenant_without_its_own_and_a_run_with_no_tenant_has_only_run_caps(deploy):
    deployment = deploy(Billed().agent())
    client = deployment.client
    client.set_budget("day", tokens=0)
    client.set_budget("day", tenant="paying", tokens=10**6)

    assert [run(deployment, tenant=t).status for t in ("new", "paying", None)] == ["stopped", "completed", "completed"]
    assert [(b.tenant, b.spent_tokens) for b in client.budgets()] == [(None, None), ("paying", TOKENS)]
    assert [[b.tenant for b in client.budgets(tenant)] for tenant in ("new", "paying")] == [[None], ["paying"]]
    client.set_budget("day")
    assert run(deployment, tenant="new").status == "completed"
    client.set_budget("run", tokens=0)
    assert run(deployment).status == "stopped"


def test_the_keys_tenant_pays_whatever_the_request_declares(deploy):
    deployment = deploy(Billed().agent())
    deployment.client.set_budget("day", tenant="acme", tokens=0)
    acme = client_with(deployment, "caller", "acme")

    assert acme.wait(acme.start("support", "hi", tenant="rich").run_id).stop == "budget_exceeded"


def test_a_run_stops_at_its_own_budget_which_may_only_narrow_the_agents(deploy):
    model = Billed(*[call("look")] * 8)
    deployment = deploy(model.agent(), settings=PRICES, budget_usd_micros=10**6, max_output_tokens=10, loop_guard=False)
    done = run(deployment, budget_usd_micros=2500)

    assert (done.stop, 1 < len(model.requests) < 8) == ("budget_exceeded", True)
    assert statuses(deployment) == ["ok"] * len(model.requests)
    with pytest.raises(ApiError, match="budget_usd_micros"):
        run(deployment, budget_usd_micros=10**6 + 1)


def test_a_reply_is_capped_only_under_a_budget_and_then_to_what_is_left(deploy):
    deployment = deploy(plain(model := Billed()))
    for tokens in (None, 10**6, 1000):
        run(deployment, budget_tokens=tokens)

    assert model.reply_caps[:2] == [None, 8192]
    assert 900 < model.reply_caps[2] < 1000 - 20
    assert run(deployment, budget_tokens=1000, max_output_tokens=1000).stop == "budget_exceeded"


def test_a_reply_cut_off_by_the_budget_says_so(deploy):
    deployment = deploy(plain(Billed(ModelResponse([TextPart("half")], finish_reason="length"))))

    assert [run(deployment, budget_tokens=tokens).stop for tokens in (1000, 10**6)] == [
        "budget_exceeded",
        "output_capped",
    ]


def test_an_image_is_not_counted_by_its_bytes_and_text_is(deploy):
    deployment = deploy(plain(Billed()), budget_tokens=20_000)

    assert run(deployment, [BinaryContent(bytes(500_000), media_type="image/png")]).status == "completed"
    assert run(deployment, "é" * 10_000).stop == "budget_exceeded"


def test_counts_in_a_callers_history_do_not_lower_the_estimate(deploy):
    deployment = deploy(plain(Billed()), budget_tokens=5000, allow_history=True)
    history = [
        {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "x" * 6000}]},
        {"kind": "response", "parts": [{"part_kind": "text", "content": "ok"}], "usage": {"input_tokens": 1}},
    ]

    assert run(deployment, history=history).stop == "budget_exceeded"


def test_a_child_that_would_overspend_ends_the_run_and_an_unpriced_one_is_flagged(deploy):
    greedy, free = Billed(*[call("look")] * 40), Billed()

    async def delegate(context: RunContext) -> str:
        await Agent(free.model("free")).run("hi", usage=context.usage)
        return (await greedy.agent(model_settings={"max_tokens": 10}).run("hi", usage=context.usage)).output

    parent = Billed(call("delegate"))
    deployment = deploy(parent.agent(tools=[delegate]), settings=PRICES, budget_usd_micros=3000)
    done = run(deployment)

    [total] = deployment.client.usage(by=[])
    assert (done.stop, len(parent.requests), 1 < len(greedy.requests) < 40) == ("budget_exceeded", 1, True)
    assert total.cost_usd_micros == COST * (1 + len(greedy.requests)) <= 3000
    assert total.unpriced == done.unpriced == 1


def test_agents_side_by_side_in_a_tool_take_turns_at_the_budget(deploy, monkeypatch):
    monkeypatch.setattr("outlast.features.spend.meter.POLL_SECONDS", 0)
    inside = Counter()

    class Slow(Billed):
        async def respond(self, messages, info):
            inside["now"] += 1
            inside["most"] = max(inside["most"], inside["now"])
            for _ in range(20):
                await asyncio.sleep(0)
            inside["now"] -= 1
            return await super().respond(messages, info)

    async def both() -> int:
        return len(await asyncio.gather(*(Agent(Slow().model()).run("hi") for _ in range(2))))

    deployment = deploy(Billed(call("both")).agent(tools=[both]), budget_tokens=10_000)

    assert (run(deployment).status, inside["most"], statuses(deployment)) == ("completed", 1, ["ok"] * 4)


def test_a_turn_blocked_by_a_reservation_waits_with_no_worker_and_no_attempt(deploy):
    deployment = deploy(plain(Billed()))
    client = deployment.client
    client.set_budget("month", tenant="acme", tokens=10_000)
    deployment.crash_next("model")
    first, second = (client.start("support", "hi", tenant="acme") for _ in range(2))
    deployment.advance(20)

    assert event_types(deployment, second).count("turn_postponed") > 4
    assert statuses(deployment) == ["reserved"]
    assert [client.wait(each.run_id).status for each in (first, second)] == ["completed"] * 2
    assert spent(deployment) <= 10_000


def test_a_check_that_fails_calls_no_model_and_is_waited_out(deploy, sql):
    deployment = deploy((model := Billed()).agent(), outage_timeout=600)
    sql("ALTER FUNCTION outlast.reserve RENAME TO broken")
    done = run(deployment)

    assert (event_types(deployment, done).count("turn_failed") > 8, model.requests) == (True, [])
    assert "the budget could not be checked" in done.failure.message


@pytest.mark.parametrize(("chain", "commits"), [(True, 2), (False, 6)])
def test_a_budget_adds_no_commit_to_a_turn(deploy, sql, chain, commits):
    model = Billed(*[lambda messages: marks.append(sql(NEXT_TRANSACTION)[0][0]) or call("look")] * 6)
    deployment, marks = deploy(model.agent(), settings=PRICES, loop_guard=False, options={"chain": chain}), []
    deployment.client.set_budget("day", tenant="acme", tokens=10**6, cost_usd_micros=10**7)
    run(deployment, tenant="acme", budget_tokens=10**6)

    # The least, because other databases of the server, and its vacuum, take transaction ids too.
    assert min(later - earlier for earlier, later in itertools.pairwise(marks)) == commits


@pytest.mark.long
def test_two_hundred_runs_at_once_with_workers_lost_never_pass_the_cap(deploy, sql):
    cap, peaks = 60_000, []

    def note_the_peak(messages):
        peaks.append(sql("SELECT sum(input_tokens + output_tokens) FROM outlast.ledger")[0][0])
        if len(peaks) % 9 == 0:
            deployment.crash_next("model")
        return call("look") if len(messages) == 1 else "done"

    model = Billed(note_the_peak, note_the_peak)
    deployment = deploy(model.agent(), max_output_tokens=2000, options={"chain": True})
    client = deployment.client
    client.set_budget("month", tenant="acme", tokens=cap)
    for _ in range(200):
        client.start("support", "hi", tenant="acme")
    with side_by_side(deployment, 24):
        while list(client.runs(status="running")):
            deployment.advance(60)
    deployment.advance(60)

    assert {each.stop for each in client.runs()} == {"completed", "budget_exceeded"}
    assert cap - 3000 < spent(deployment) == next(client.budgets()).spent_tokens
    assert max(*peaks, spent(deployment)) <= cap
    assert (len(statuses(deployment)), set(statuses(deployment))) == (len(model.requests), {"ok", "lost"})
    assert sql("SELECT count(*) > 0 FROM outlast.events WHERE type = 'turn_postponed'") == [(True,)]
