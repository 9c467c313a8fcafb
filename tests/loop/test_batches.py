"""Several model steps in one invocation."""

import asyncio
import json
import threading

import pytest
from pydantic_ai import Agent, FunctionToolset, ModelResponse, RunContext, TextPart
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel

from outlast import Harness
from outlast.engine import batch
from outlast.local import in_process
from tests.scripted import call

PATIENCE = 20


@pytest.fixture
def invocations(monkeypatch):
    """The types of the tasks in each, as their names begin."""
    seen, handle = [], in_process.activity.handle

    def noting(worker, event, context):
        seen.append([json.loads(record["body"])["task"].partition(":")[0] for record in event["Records"]])
        return handle(worker, event, context)

    monkeypatch.setattr(in_process.activity, "handle", noting)
    return seen


@pytest.fixture
def start(outlast_deploy, sql):
    """`start(respond, *prompts)`: a backlog of runs, each of a tenant of its own."""

    def start(respond, *prompts, agent=None, settings=None, chain=False, **profile):
        async def model(messages, info):
            reply = await respond(messages[0].parts[-1].content, messages, info)
            return ModelResponse([TextPart(reply) if isinstance(reply, str) else reply])

        harness = Harness(**settings or {})
        harness.add(Agent(FunctionModel(model), name="support", **agent or {}), **profile)
        deployment = outlast_deploy(harness, model_batch=10, chain=chain)
        return deployment, [deployment.client.start("support", each, tenant=each).run_id for each in prompts]

    return start


def outputs(deployment, runs):
    return [deployment.client.wait(run).output for run in runs]


@pytest.mark.parametrize("chain", [False, True])
def test_they_wait_together_each_with_its_own_tenants_deps_and_tools_stay_alone(start, invocations, chain):
    everyone = asyncio.Barrier(4)

    async def respond(prompt, messages, info):
        if len(messages) > 1:
            return f"{prompt} {messages[0].instructions} {messages[-1].parts[0].content}"
        await asyncio.wait_for(everyone.wait(), PATIENCE)
        return call("whose")

    def whose(ctx: RunContext[str]) -> str:
        return ctx.deps

    agent = {"tools": [whose], "instructions": lambda ctx: ctx.deps}
    deployment, runs = start(respond, *"abcd", agent=agent, deps=lambda info: info.tenant, chain=chain)

    assert outputs(deployment, runs) == ["a a a", "b b b", "c c c", "d d d"]
    assert invocations[:5] == [["model"] * 4, *[["tool"]] * 4]
    assert [len([*deployment.client.ledger(tenant=tenant)]) for tenant in "abcd"] == [2] * 4


def test_one_that_hangs_delays_none(start, sql):
    async def respond(prompt, messages, info):
        while prompt == "slow" and sql("SELECT count(*) FROM outlast.events WHERE type = 'answered'") != [(2,)]:
            await asyncio.sleep(0.01)
        return prompt

    deployment, runs = start(
        respond, "slow", "b", "c", settings={"model_timeout": PATIENCE}, model_recovery={"max_attempts": 1}
    )
    assert outputs(deployment, runs) == ["slow", "b", "c"]


def test_one_that_blocks_the_loop_has_them_all_taken_again_alone(start, invocations, monkeypatch):
    monkeypatch.setattr(batch, "BLOCKED_SECONDS", 0.2)
    everyone, release = asyncio.Barrier(3), threading.Event()

    async def respond(prompt, messages, info):
        if len(invocations) == 1:
            await everyone.wait()
            await asyncio.Event().wait() if prompt != "blocks" else release.wait(PATIENCE)
        return prompt

    deployment, runs = start(respond, "blocks", "b", "c", model_recovery={"max_attempts": 1})
    began = deployment.now
    assert outputs(deployment, runs) == ["blocks", "b", "c"]
    release.set()
    assert (invocations, deployment.now) == ([["model"] * 3, *[["model"]] * 3], began)


def test_a_crash_costs_no_attempt_and_each_comes_again_alone(start, invocations):
    asked = []

    async def respond(prompt, messages, info):
        asked.append(prompt)
        if asked.count(prompt) == 2:
            raise ConnectionError
        return prompt

    deployment, runs = start(respond, *"abc", model_recovery={"max_attempts": 2})
    for _ in runs:
        deployment.crash_next("model")

    assert outputs(deployment, runs) == [*"abc"]
    assert invocations[:4] == [["model"] * 3, *[["model"]] * 3]


def test_a_step_that_keeps_crashing_still_runs_out_of_attempts(start):
    async def respond(prompt, messages, info):
        return prompt

    deployment, runs = start(respond, *"ab", model_recovery={"max_attempts": 1})
    for _ in range(4):
        deployment.crash_next("model")

    assert [deployment.client.wait(run).failure.code for run in runs] == ["worker_lost"] * 2


def test_a_failure_is_its_own_runs_alone(start):
    async def respond(prompt, messages, info):
        if prompt == "bad":
            raise ModelHTTPError(400, "model")
        return prompt

    deployment, runs = start(respond, "a", "bad", "c")
    assert outputs(deployment, runs) == ["a", None, "c"]


@pytest.mark.parametrize("agent", [{"toolsets": [lambda ctx: FunctionToolset()]}, {"max_concurrency": 1}])
def test_an_agent_that_may_hold_a_session_or_has_a_limiter_goes_alone(start, invocations, agent):
    async def respond(prompt, messages, info):
        return f"{prompt} {len(invocations[-1])}"

    deployment, runs = start(respond, *"ab", agent=agent)
    assert outputs(deployment, runs) == ["a 1", "b 1"]


def test_a_size_that_sqs_cannot_give_at_once_is_refused(outlast_deploy):
    with pytest.raises(ValueError, match="from 1 to 10"):
        outlast_deploy(Harness(), model_batch=11)


@pytest.mark.parametrize(("tokens", "together"), [(5_000, 1), (10_000, 1), (100_000, 2)])
def test_a_run_whose_budget_could_not_bear_a_lost_request_goes_alone(start, invocations, tokens, together):
    async def respond(prompt, messages, info):
        return len(invocations[-1]) * prompt

    deployment, runs = start(respond, *"ab", budget_tokens=tokens)
    assert outputs(deployment, runs) == ["a" * together, "b" * together]
    assert {row.status for row in deployment.client.ledger()} == {"ok"}


def test_a_timeout_in_a_batch_costs_no_attempt(start, invocations):
    async def respond(prompt, messages, info):
        if len(invocations) == 1:
            await asyncio.Event().wait()
        return prompt

    deployment, runs = start(respond, *"ab", settings={"model_timeout": 1}, model_recovery={"max_attempts": 1})
    assert (outputs(deployment, runs), invocations[1:]) == (["a", "b"], [["model"]] * 2)
