"""One tenant cannot hurt another, or go round its own limits."""

import random
import string

import pytest
from pydantic_ai import ModelResponse, TextPart

from outlast import ApiError, Harness, Rules, current_call
from tests.agents.bot import AGENT, Bot, tell
from tests.api.test_access import client_with
from tests.loop.test_retries import refusal
from tests.scripted import Script, call, run

DAY = 24 * 3600


def noise(size):
    return "".join(random.Random(size).choices(string.ascii_letters, k=size))


def test_a_callers_pattern_has_a_deadline(deploy, monkeypatch):
    deployment = deploy(Script(f'"{"a" * 40}!"').agent())

    def checked_against(pattern):
        return run(deployment, answer_check={"scorer": {"id": "json_schema", "target": {"pattern": pattern}}})

    assert checked_against("^(?=a)a+(?<!b)!$").status == "completed"
    monkeypatch.setattr("outlast.schemas.DEADLINE_SECONDS", 0.5)
    assert "simplify its patterns" in checked_against("^(a+)+$").failure.message


@pytest.mark.parametrize("how", ["answers", "is cut off", "is erased"])
def test_a_huge_cap_and_a_cancel_spend_nobodys_budget(deploy, how):
    def stop_this_run(messages):
        (deployment.client.erase_run if how == "is erased" else deployment.client.cancel)(messages[-1].run_id)
        if how == "is cut off":
            raise ConnectionError
        return ModelResponse([TextPart("late")])

    deployment = deploy(Script(stop_this_run).agent(), mesh="desk")
    deployment.client.set_mesh_budget("desk", "day", tokens=1_000_000)
    deployment.client.start("support", "hi", tenant="acme", max_output_tokens=900_000)
    deployment.advance(120)

    assert 0 < next(deployment.client.meshes()).budget.spent_tokens < 10_000


def test_draws_keep_to_the_limit_on_open_runs_and_count_as_starts(deploy):
    deployment = deploy(Bot().agent())
    client, most = deployment.client, 0
    client.set_limits("acme", open_runs=2, starts_per_minute=4)
    job = client.start("support", "hi", tenant="acme", draws=5)
    assert refusal(client.start, "support", "hi", tenant="acme") == "too_many_runs"
    while deployment.step():
        most = max(most, sum(not each.ended_at for each in client.runs(purpose="draw")))

    assert (most, client.get(job.run_id).output["attempts"]) == (2, 5)
    assert refusal(client.start, "support", "hi", tenant="acme") == "too_many_starts"


def test_a_paused_agent_that_holds_a_message_takes_a_place(deploy):
    deployment = deploy(Bot().agent())
    client = client_with(deployment, "caller", "acme")
    for name in "ab":
        tell(deployment, "hi", agent=f"support/{name}", tenant="acme")
        client.control(f"support/{name}", "pause")
    deployment.client.set_limits("acme", open_runs=1)
    client.send("support/a", "later")

    assert refusal(client.send, "support/b", "later") == "too_many_runs"


@pytest.mark.parametrize(("limit", "most"), [("MAX_POSTED", 2), ("MAX_POSTED_BYTES", 250)])
def test_a_run_takes_only_so_many_steers(deploy, monkeypatch, limit, most):
    monkeypatch.setattr(f"outlast.engine.runs.{limit}", most)
    client = deploy(Bot().agent()).client
    run_id = client.start("support", "hi").run_id
    for id in "aba":
        client.steer(run_id, "x" * 100, id)

    assert refusal(client.steer, run_id, "x" * 100) == "too_many_steers"


def test_a_refused_request_leaves_no_blob_and_a_taken_one_keeps_its_own(deploy):
    deployment = deploy(Bot().agent())
    client, large = client_with(deployment, "caller", "acme"), noise(100_000)
    ended = client.wait(client.start("support", large).run_id)
    client.send(AGENT, "hi")
    client.control(AGENT, "pause")
    client.send(AGENT, large, id="held")
    deployment.drain()
    before = {*deployment._cloud.blobs}
    client.send(AGENT, large, id="held")
    deployment.client.set_limits("acme", open_runs=0)
    for request, to in ((client.start, "support"), (client.steer, ended.run_id), (client.send, "support/b")):
        assert refusal(request, to, large)
    deployment.advance(3600)

    assert {*deployment._cloud.blobs} == before


def test_another_tenants_kind_is_neither_named_nor_forked_into(deploy):
    deployment = deploy(Bot().agent())
    client, harness = client_with(deployment, "caller", "acme"), Harness()
    ended = client.wait(client.start("support", "hi").run_id)
    harness.add(Bot().agent(), tenant="globex")
    deployment.redeploy(harness)

    with pytest.raises(ApiError, match="Deployed: none"):
        client.start("typo", "hi")
    assert refusal(client.fork, ended.run_id, "more") == "other_tenant"


def test_a_callers_tool_name_is_sealed_and_its_schema_has_a_deadline(deploy, sql, monkeypatch):
    monkeypatch.setattr("outlast.schemas.DEADLINE_SECONDS", 0.5)
    deployment = deploy(Script(call("jane_doe")).agent(), allow_run_override=True, policy=Rules(write="ask"))
    schema = {"type": "object", "patternProperties": {"^(a+)+$": {}}}
    client, waiting = (
        deployment.client,
        run(deployment, client_toolsets=[[{"name": "jane_doe", "parameters_json_schema": schema}]]),
    )
    assert refusal(client.edit, waiting.run_id, waiting.approvals[0].signal, {"a" * 40 + "!": 1}) == "invalid_arguments"
    client.approve(waiting.run_id, waiting.approvals[0].signal)
    client.answer(waiting.run_id, client.wait(waiting.run_id).deferred[0].signal, "found")
    client.wait(waiting.run_id)

    assert [event.tool for event in client.events(waiting.run_id) if event.type == "tool_completed"] == ["jane_doe"]
    assert sql("SELECT type FROM outlast.events WHERE data::text ~ 'jane_doe'") == []


def test_a_file_whose_name_is_not_text_is_the_calls_error(deploy):
    script = Script(call("unpack"))
    agent = script.agent()

    @agent.tool_plain(metadata={"uses_workspace": True})
    def unpack():
        (current_call().workspace / "caf\udce9").touch()

    run(deploy(agent, workspace=True))
    assert "not UTF-8" in script.results[0].content


def test_an_agent_stores_each_message_once_and_retention_takes_what_no_window_holds(deploy, sql):
    bot = Bot()
    deployment = deploy(bot.agent(system_prompt="Be kind."), window=12)
    client, said = deployment.client, [noise(1000 + number) for number in range(14)]
    client.set_limits(retention_days=1)
    incarnation = tell(deployment, *said).incarnation
    for action in ["pause", "resume"] * 110:
        client.control(AGENT, action)
    stored = dict(
        sql(
            "SELECT run_id, sum(length(payload)) FROM (SELECT run_id, payload FROM outlast.events"
            " UNION ALL SELECT op, payload FROM outlast.passages) AS each GROUP BY 1"
        )
    )
    assert stored[f"{incarnation}:s14"] < 2 * stored[f"{incarnation}:s2"]  # a copy of its window would triple it
    for text in ("one", "two"):
        deployment.advance(2 * DAY)
        deployment.redeploy(deployment._harness)
        tell(deployment, text)
    deployment.advance(2 * DAY)

    assert [m.parts[-1].content for m in bot.requests[-1][::2]] == [*said[-5:], "one", "two"]
    assert sql("SELECT count(*) <= 8 FROM outlast.passages") == [(True,)]
    assert sql("SELECT id FROM outlast.inbox WHERE id ~ 'control'") == []
    assert "message_received" in [event.type for event in client.events(incarnation)]
