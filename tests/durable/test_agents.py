"""Agents that a function or a tool runs, and tools that wait."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from pydantic_ai import ModelHTTPError, RunContext, RunUsage, UsageLimits
from pydantic_ai.capabilities import SetToolMetadata
from pydantic_ai_harness import SubAgent, SubAgents

from outlast import Harness, Rules, RunNotCompleted, current_call, sleep, step, wait_for
from tests.durable.conftest import events, harness_of, job
from tests.scripted import Script, call, run, stored_results

DURABLE = {"metadata": {"durable": True}}


class Approve(BaseModel):
    reason: str


class Reject(BaseModel):
    reason: str


@dataclass
class Customer:
    name: str


class Clerk:
    """It refunds once, and then gives these replies."""

    def __init__(self, *replies, name="clerk", **options):
        self.script, self.keys = Script(call("refund"), *replies), []
        self.agent = self.script.agent(name, **options)
        self.agent.tool_plain(name="refund")(lambda: self.keys.append(current_call().key))


def running(agent, **options):
    async def function():
        return (await agent.run("go", **options)).output

    return function


def test_an_added_agent_is_a_child_with_its_approvals_and_its_types(deploy_function):
    clerk, seen = Clerk(call("final_result_Reject", reason="fraud"), output_type=Approve | Reject), []

    async def function():
        usage = RunUsage()
        result = await clerk.agent.run("go", usage=usage)
        await sleep("nap", 1)
        last = result.all_messages(output_tool_return_content="noted")[-1].parts[0].content
        seen.append((result.output, usage.requests, last, len(result.new_messages())))

    deployment = deploy_function(function, (clerk.agent, {"approval_timeout": 9999}), policy=Rules(write="ask"))
    root = job(deployment)
    [approval] = root.approvals
    assert (approval.deadline - deployment.now).total_seconds() == 9999
    deployment.client.approve(approval.run_id, approval.signal)

    assert deployment.client.wait(root.run_id).usage.requests == 2
    assert (seen, len(clerk.keys)) == ([(Reject(reason="fraud"), 2, "noted", 5)], 1)
    assert [node.kind for node in deployment.client.tree(root.run_id)] == ["job", "clerk"]


def test_a_child_takes_a_history_limits_and_deps(deploy_function):
    script = Script("one", "two")
    agent = script.agent(deps_type=Customer)
    agent.instructions(lambda ctx: ctx.deps.name)

    async def function():
        first = await agent.run("go", deps=Customer("ann"))
        second = await agent.run("again", deps=Customer("bob"), message_history=first.all_messages())
        with pytest.raises(RunNotCompleted, match="usage_limit"):
            await agent.run("no", deps=Customer("eve"), usage_limits=UsageLimits(request_limit=0))
        return second.output, len(second.all_messages()), len(second.new_messages())

    assert job(deploy_function(function, agent)).output == ["two", 4, 2]
    assert [info.instructions for info in script.infos] == ["ann", "bob"]


@pytest.mark.parametrize(
    ("options", "says"), [({"output_type": int}, "`output_type=`"), ({"deps": threading.Lock()}, "a factory")]
)
def test_what_a_child_cannot_take_is_refused(deploy_function, options, says):
    clerk = Clerk()
    assert says in job(deploy_function(running(clerk.agent, **options), clerk.agent)).failure.message
    assert clerk.script.requests == []


@pytest.mark.parametrize(
    "bounds",
    [
        {"read_only": True},
        {"policy": Rules(write="deny")},
        {"mandate": {"tools": []}},
        {"mandate": {"max_depth": 0}},
        {"flow_rules": [{"labels": ["effect:write"], "action": "deny"}]},
        {"budget_tokens": 0},
    ],
)
def test_what_binds_a_function_binds_its_child(deploy_function, bounds):
    clerk = Clerk()
    ended = job(deploy_function(running(clerk.agent), clerk.agent, **bounds))
    assert (bool(ended.ended_at), clerk.keys) == (True, [])


def test_a_budget_stops_the_function_and_a_retry_goes_on_in_the_child(deploy_function):
    clerk = Clerk()
    deployment = deploy_function(running(clerk.agent), clerk.agent)
    stopped = job(deployment, budget_tokens=0)
    retried = deployment.client.wait(deployment.client.retry(stopped.run_id, budget_tokens=10**6).run_id)
    assert (stopped.stop, retried.output, len(clerk.keys)) == ("budget_exceeded", "done", 1)


def test_a_retry_makes_no_call_of_a_failed_or_cancelled_child_again(deploy_function):
    def breaks_once(messages):
        if len(failing.script.requests) == 2:
            raise ModelHTTPError(401, "m")
        return "mended"

    failing, waiting = Clerk(breaks_once), Clerk(call("ask"), name="other")
    waiting.agent.tool_plain(name="ask", requires_approval=True)(lambda: "asked")

    async def function():
        async def later():
            await sleep("nap", 5)
            return await failing.agent.run("go")

        return [each.output for each in await asyncio.gather(later(), waiting.agent.run("go"))]

    deployment = deploy_function(function, failing.agent, waiting.agent)
    client, first = deployment.client, deployment.client.start("job")
    deployment.advance(60)
    second = client.wait(client.retry(first.run_id).run_id)
    client.approve(second.approvals[0].run_id, second.approvals[0].signal)

    assert (client.wait(second.run_id).output, len(failing.keys), len(waiting.keys)) == (["mended", "done"], 1, 1)


@pytest.mark.parametrize("how", ["cancel", "race", "erase"])
def test_a_child_that_is_no_longer_wanted_loses_its_approval(deploy_function, how):
    clerk = Clerk()

    async def function():
        child = asyncio.create_task(clerk.agent.run("go"))
        await asyncio.wait([child, asyncio.create_task(sleep("deadline", 60))], return_when=asyncio.FIRST_COMPLETED)
        child.cancel()
        await sleep("after", 600)

    deployment = deploy_function(function, (clerk.agent, {"policy": Rules(write="ask")}))
    root = job(deployment)
    assert root.approvals
    {"cancel": deployment.client.cancel, "erase": deployment.client.erase_run}.get(how, bool)(root.run_id)
    deployment.advance(61)

    assert ([*deployment.client.approvals()], clerk.keys) == ([], [])


def test_an_agent_that_was_not_added_is_one_metered_step(deploy_function):
    clerk = Clerk()

    async def function():
        output = (await clerk.agent.run("go")).output
        await sleep("nap", 1)
        return output

    deployment = deploy_function(function)
    done = job(deployment)
    assert (done.output, done.usage.requests, len([*deployment.client.ledger()]), len(clerk.keys)) == ("done", 2, 2, 1)
    assert job(deployment, budget_tokens=0).stop == "budget_exceeded"


@pytest.mark.parametrize("was_added", [False, True])
def test_a_finished_call_is_kept_by_a_deploy_that_adds_or_removes_its_agent(deploy_function, was_added):
    clerk = Clerk()

    async def function():
        await clerk.agent.run("go")
        await sleep("nap", 60)
        return (await clerk.agent.run("again")).output

    deployment = deploy_function(function, *[clerk.agent] * was_added)
    started = deployment.client.start("job")
    deployment.drain()
    deployment.redeploy(harness_of(function, *[clerk.agent] * (not was_added)))
    deployment.advance(100)
    assert (deployment.client.get(started.run_id).output, len(clerk.keys)) == ("done", 2)


@pytest.mark.parametrize("is_added", [False, True])
def test_limits_hold_over_many_calls(deploy_function, is_added):
    script = Script()
    agent = script.agent()

    async def function(requests: int):
        usage = RunUsage()
        for number in range(9):
            await agent.run(str(number), usage=usage, usage_limits=UsageLimits(request_limit=requests))

    deployment = deploy_function(function, *[agent] * is_added)
    assert (job(deployment, 3).status, len(script.requests)) == ("failed", 3)
    assert job(deployment, 99, max_total_tokens=100).stop == "tokens_exhausted"


@pytest.mark.parametrize("is_added", [False, True])
def test_a_named_agents_function_parks_at_a_budget_and_repeats_nothing(deploy_function, is_added):
    did, agent = [], Script().agent()

    async def function(text: str):
        await step("charge", did.append, text)
        return (await agent.run(text)).output

    deployment = deploy_function(function, *[agent] * is_added)
    client = deployment.client
    client.set_budget("hour", tenant="acme", tokens=1)
    for text in ("one", "two"):
        client.send("job/ann", text, tenant="acme")
    deployment.advance(3 * 3600)
    assert (client.agent("job/ann", tenant="acme").status, did) == ("parked", ["one"])
    client.set_budget("hour", tenant="acme", tokens=10**6)
    deployment.advance(60)

    assert (client.agent("job/ann", tenant="acme").last_answer, did) == ("done", ["one", "two"])


def test_such_an_agent_cannot_wait(deploy_function):
    agent = Script(call("nap")).agent("inner")

    @agent.tool_plain(**DURABLE)
    async def nap():
        await sleep("nap", 1)

    assert "Add that agent" in job(deploy_function(running(agent))).failure.message


def test_an_agent_that_runs_itself_ends_at_a_depth(outlast_deploy, monkeypatch):
    monkeypatch.setattr("outlast.features.durable.children.MAX_DEPTH", 2)
    agent = Script(call("again")).agent()
    agent.tool_plain(name="again", **DURABLE)(running(agent))
    (harness := Harness()).add(agent)
    deployment = outlast_deploy(harness)

    assert len([*deployment.client.tree(run(deployment).run_id)]) == 3


@pytest.mark.parametrize(("policy", "ran"), [(Rules(), ["work"]), (Rules(write="ask"), [])])
def test_a_function_as_a_delegate_counts_as_a_write(outlast_deploy, policy, ran):
    did = []

    async def function(task: str):
        await step("do", did.append, task)

    lead = Script(call("delegate", agent="job", task="work")).agent()
    deployment = outlast_deploy(harness_of(function, (lead, {"mandate": {"peers": ["job"]}, "policy": policy})))
    assert (run(deployment).output, did) == ("done", ran)


# Tools


@pytest.mark.parametrize("chain", [False, True])
def test_a_durable_tool_steps_sleeps_waits_and_runs_a_child(outlast_deploy, chain):
    clerk, did = Clerk(), []
    agent = Script(call("export")).agent()

    @agent.tool(**DURABLE)
    async def export(ctx: RunContext) -> str:
        await step("begin", did.append, "begun")
        output = (await clerk.agent.run("go", usage=ctx.usage)).output
        await sleep("nap", 60)
        return f"{output} {await wait_for('ready', int, timeout=600)}"

    harness = Harness()
    harness.add(agent, policy=Rules(tools={"export": "ask"}), deferred_tools_supported=False)
    harness.add(clerk.agent)
    deployment = outlast_deploy(harness, chain=chain)
    client, root = deployment.client, run(deployment)
    client.approve(root.run_id, root.approvals[0].signal)
    deployment.crash_next("tool")
    assert [each.tool for each in client.wait(root.run_id).deferred] == ["ready"]
    client.answer(root.run_id, "ready", 7)

    root = client.wait(root.run_id)
    assert ([each["content"] for each in stored_results(deployment, root)], did) == (["done 7"], ["begun"])
    assert (root.usage.requests, len(clerk.keys)) == (4, 1)


def test_read_only_tools_wait_side_by_side(deploy):
    agent = Script([call("nap", seconds=50), call("nap", seconds=30)]).agent()

    @agent.tool_plain(metadata={"durable": True, "effect": "read_only"})
    async def nap(seconds: int):
        await sleep("nap", seconds)
        return seconds

    done = run(deployment := deploy(agent))
    assert [each["content"] for each in stored_results(deployment, done)] == [50, 30]
    assert (done.ended_at - done.created_at).total_seconds() == 50


def test_an_interrupt_ends_a_tool_that_waits(deploy):
    agent = Script(call("nap")).agent()

    @agent.tool_plain(**DURABLE)
    async def nap():
        await sleep("nap", 9999)

    deployment = deploy(agent)
    deployment.client.send("support/ann", "go")
    deployment.drain()
    deployment.client.send("support/ann", "stop", urgency="interrupt")
    deployment.drain()

    assert deployment.client.agent("support/ann").last_answer == "done"
    assert "outcome is unknown" in repr(deployment.client.agent_messages("support/ann"))


def test_what_a_tool_has_open_ends_with_its_call(deploy, sql):
    agent = Script(call("ask"), call("gate")).agent()
    agent.tool_plain(name="gate", requires_approval=True)(lambda: None)

    @agent.tool_plain(**DURABLE)
    async def ask():
        forgotten = asyncio.create_task(wait_for("never", int, timeout=9999))
        await sleep("nap", 1)
        return forgotten.done()

    waiting = run(deployment := deploy(agent))
    deployment.advance(1)
    waiting = deployment.client.get(waiting.run_id)
    assert ([each.tool for each in waiting.approvals], waiting.deferred) == (["gate"], [])


def test_any_other_tool_runs_an_added_agent_inline_and_cannot_wait(outlast_deploy):
    clerk, agent = Clerk(), Script(call("inline"), call("nap")).agent()
    agent.tool_plain(name="inline")(running(clerk.agent))

    @agent.tool_plain
    async def nap():
        await sleep("nap", 1)

    harness = Harness()
    harness.add(agent)
    harness.add(clerk.agent)
    done = run(deployment := outlast_deploy(harness))

    inline, refused = (each["content"] for each in stored_results(deployment, done))
    assert (inline, '"durable": True' in refused, events(deployment, done, "child_started")) == ("done", True, [])


def test_a_durable_tool_cannot_be_at_most_once():
    agent = Script().agent()
    agent.tool_plain(name="both", metadata={"durable": True, "at_most_once": True})(lambda: None)
    with pytest.raises(ValueError, match="Choose one"):
        Harness().add(agent)


def test_sub_agents_are_children_when_their_tool_is_durable(outlast_deploy):
    clerk = Clerk()
    capabilities = [SubAgents(agents=[SubAgent(clerk.agent)], agent_folders=None), SetToolMetadata(durable=True)]
    harness = Harness()
    harness.add(Script(call("delegate_task", agent_name="clerk", task="go")).agent(capabilities=capabilities))
    harness.add(clerk.agent, policy=Rules(write="ask"))

    assert [each.tool for each in run(outlast_deploy(harness)).approvals] == ["refund"]


def test_each_call_of_an_inner_agent_has_a_lasting_key_of_its_own(deploy):
    keys, inner = [], Script(call("pay", to="ann"), [call("pay", to="bob"), call("pay", to="ann")]).agent("inner")
    inner.tool_plain(name="pay")(lambda to: keys.append(current_call().key))
    agent = Script(call("payroll")).agent()
    agent.tool_plain(name="payroll")(running(inner))
    deployment = deploy(agent)
    deployment.crash_next("tool")
    run(deployment)

    assert (len(keys), len({*keys})) == (6, 3)


def test_current_call_is_made_up_only_with_no_deployment(deploy):
    keys, errors, agent = [], [], Script(call("pay"), call("pay")).agent()

    @agent.tool_plain
    def pay():
        keys.extend([current_call().key, current_call().key])
        with ThreadPoolExecutor() as threads:  # which do not inherit the call
            errors.append(type(threads.submit(current_call).exception()).__name__)

    agent.run_sync("go")
    assert (keys[0] == keys[1], len({*keys})) == (True, 2)
    run(deploy(agent))
    assert errors == ["NoneType"] * 2 + ["RuntimeError"] * 2


def test_under_plain_asyncio_an_agent_still_takes_its_variables_name():
    async def main():
        nameless = Script().agent(None)
        await nameless.run("go")
        return nameless.name

    assert asyncio.run(main()) == "nameless"
