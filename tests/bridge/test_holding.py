"""An agent that is held open along a chain must not be able to tell. `test_differential.py` has the usual cases."""

import asyncio
import itertools
import threading
from dataclasses import dataclass

import pytest
from pydantic_ai import Agent, FunctionToolset, RunContext, UserError
from pydantic_ai.capabilities import AbstractCapability, Thinking

from outlast import Harness, current_call
from outlast.local.lambda_events import Context
from tests.scripted import Script, call, run, stored_results


@pytest.fixture
def openings(monkeypatch):
    opened, original = [], Agent.iter

    def iter(self, *arguments, **options):
        opened.append(self.name)
        return original(self, *arguments, **options)

    monkeypatch.setattr(Agent, "iter", iter)
    return opened


def results_of(deploy, tool, chain, *, times=3, agent=None, start=None, **options):
    agent = Script(*[call(tool.__name__)] * times).agent(tools=[tool], **agent or {})
    deployment = deploy(agent, options={"chain": chain}, loop_guard=False, max_steps=50, **options)
    return [part["content"] for part in stored_results(deployment, run(deployment, **start or {}))]


def work() -> str:
    return "ok"


class OnEveryRequest(AbstractCapability):
    async def before_model_request(self, ctx, request_context):
        return request_context


class AsItOpens(AbstractCapability):
    async def before_run(self, ctx):
        pass


class Dated(AbstractCapability):
    def get_instructions(self):
        return "It might be the time."


class Connected(FunctionToolset):
    pass


@pytest.mark.parametrize(
    ("options", "is_held"),
    [
        *(({}, True), ({"capabilities": [Thinking(), OnEveryRequest()]}, True)),
        *(({"capabilities": [each]}, False) for each in (AsItOpens(), Dated())),
        *(
            (each, False)
            for each in ({"toolsets": [Connected()]}, {"metadata": lambda ctx: {}}, {"max_concurrency": 1})
        ),
    ],
)
def test_it_is_held_only_if_none_of_its_code_runs_as_it_opens(deploy, openings, options, is_held):
    assert results_of(deploy, work, True, agent=options) == ["ok"] * 3
    assert len(openings) == (1 if is_held else 7)


def test_the_deps_factory_runs_and_ends_in_every_step(deploy, openings):
    log = []

    async def deps(info):
        log.append("opened")
        yield len(log)
        log.append("closed")

    def look(ctx: RunContext[int]) -> int:
        return ctx.deps

    assert results_of(deploy, look, True, deps=deps) == [3, 7, 11]
    assert (log, len(openings)) == (["opened", "closed"] * 7, 1)


@dataclass
class Cache:
    _seen: list


@pytest.mark.parametrize("chain", [False, True])
def test_nothing_in_memory_reaches_the_next_step(deploy, chain):
    keys = set()

    def scribble(ctx: RunContext[Cache]) -> list:
        ctx.deps._seen.append(1)
        ctx.metadata["seen"].append(1)
        ctx.messages[0].parts[0].content += "!"
        keys.add(current_call().key)
        return [len(ctx.deps._seen), len(ctx.metadata["seen"]), ctx.messages[0].parts[0].content]

    found = results_of(deploy, scribble, chain, deps=lambda info: Cache([]), start={"metadata": {"seen": []}}, times=40)
    assert (found, len(keys)) == ([[1, 1, "hello!"]] * 40, 40)


@pytest.mark.parametrize("chain", [False, True])
def test_a_tool_that_cancels_its_run_fails_its_call(deploy, chain):
    async def quit(ctx: RunContext) -> str:
        ctx.cancel()
        await asyncio.Event().wait()

    assert results_of(deploy, quit, chain) == ["RunCancelled: The agent run was cancelled."] * 3


def test_a_tool_that_overruns_is_stopped_and_the_run_goes_on(deploy):
    stopped = []

    async def hang() -> str:
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    found = results_of(deploy, hang, True, times=2, settings={"tool_timeout": 0.3})
    assert (["passed `tool_timeout`" in each for each in found], stopped) == ([True] * 2, [True] * 2)


@pytest.mark.parametrize("step", ["model", "tool"])
def test_a_crash_costs_only_its_step(outlast_deploy, openings, step):
    script, harness = Script(call("work"), call("work")), Harness()
    harness.add(script.agent(tools=[work]))
    deployment = outlast_deploy(harness, chain=True)
    deployment.crash_next(step)

    assert (run(deployment).output, len(script.requests), len(openings)) == ("done", 3 + (step == "model"), 2)


@pytest.mark.parametrize(("timeout", "chains"), [(900, 6), (1800, 1)])
def test_a_long_invocation_chains_for_over_ten_minutes(deploy, openings, monkeypatch, timeout, chains):
    """Each model call takes two minutes. A chain never begins one that would have less than its whole timeout."""
    spent = [0]

    def slowly(reply):
        def after_two_minutes(messages):
            spent[0] += 120
            return reply

        return after_two_minutes

    monkeypatch.setattr(Context, "__init__", lambda self: spent.__setitem__(0, 0))
    monkeypatch.setattr(Context, "get_remaining_time_in_millis", lambda _: (timeout - spent[0]) * 1000)
    agent = Script(*[slowly(call("work"))] * 5, slowly("done")).agent(tools=[work])

    assert (run(deploy(agent, options={"chain": True}, loop_guard=False)).output, len(openings)) == ("done", chains)


def test_an_override_in_the_deps_factory_holds_for_its_own_step(deploy):
    script, steps = Script(call("work"), call("work")), itertools.count()
    agent = script.agent(tools=[work])

    def deps(info):
        with agent.override(instructions=str(next(steps))):
            yield

    run(deploy(agent, deps=deps, options={"chain": True}))
    assert [info.instructions for info in script.infos] == ["0", "2", "4"]


@pytest.mark.parametrize("chain", [False, True])
def test_each_step_has_its_own_copy_of_the_agents_metadata(deploy, chain):
    def count(ctx: RunContext) -> int:
        ctx.metadata["count"] += 1
        return ctx.metadata["count"]

    assert results_of(deploy, count, chain, agent={"metadata": {"count": 0, "lock": threading.Lock()}}) == [1] * 3


@pytest.mark.parametrize("chain", [False, True])
def test_a_context_that_was_kept_is_dead(deploy, chain):
    kept = []

    def keep(ctx: RunContext) -> int:
        kept.append(ctx)
        if kept[0] is not ctx:
            with pytest.raises(UserError):
                kept[0].enqueue("late")
        return len(kept[0].messages)

    assert results_of(deploy, keep, chain) == [2] * 3
