import platform
from datetime import timedelta

import pytest
from pydantic_ai import CallDeferred, ExternalToolset, ToolDefinition

from examples import client_tool
from outlast import Client, Deny
from tests.loop.test_threads import refusal
from tests.scripted import Script, call, run

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def agent_of(script):
    return script.agent(toolsets=[ExternalToolset([ToolDefinition(name="open", parameters_json_schema=SCHEMA)])])


@pytest.mark.parametrize("chain", [False, True])
def test_a_callers_key_answers_each_call_once_in_any_order_through_a_crash(deploy, chain):
    script = Script([call("open", path=path) for path in "abc"])
    deployment = deploy(agent_of(script), options={"chain": chain}, settings={"tool_output_limit": 5})
    client = Client("http://outlast.test", deployment.client.create_key("caller").key, transport=deployment.transport)
    waiting = run(deployment)
    a, b, c = sorted(waiting.deferred, key=lambda pending: pending.arguments["path"])

    assert (waiting.status, waiting.approvals, list(client.approvals())) == ("suspended", [], [])
    assert refusal(client.approve, a.run_id, a.signal) == (422, "wrong_kind_of_answer")
    deployment.crash_next("tool")
    client.answer(c.run_id, c.signal, "a long result")
    client.answer(b.run_id, b.signal, error="gone")
    for _ in range(2):
        client.answer(a.run_id, a.signal, None)
    assert refusal(client.answer, a.run_id, a.signal, "other") == (409, "already_decided")

    assert client.wait(waiting.run_id).output == "done"
    assert [(result.outcome, result.content) for result in script.results[:2]] == [
        ("success", None),
        ("failed", "gone"),
    ]
    assert script.results[2].content.endswith("…[truncated]")


@pytest.mark.parametrize(("edit", "asked"), [("b", [{"path": "b"}]), ("secret", [])])
def test_a_client_is_asked_only_for_what_the_policy_and_the_approver_let_through(deploy, edit, asked):
    script = Script(call("open", path="a"))
    deployment = deploy(agent_of(script), policy=lambda c: Deny("No.") if c.arguments["path"] == "secret" else "ask")
    client, waiting = deployment.client, run(deployment)
    where = waiting.run_id, waiting.approvals[0].signal

    assert (waiting.deferred, refusal(client.answer, *where, "x")) == ([], (422, "wrong_kind_of_answer"))
    client.edit(*where, {"path": edit})
    deferred = client.wait(waiting.run_id).deferred
    assert [pending.arguments for pending in deferred] == asked
    for pending in deferred:
        client.answer(pending.run_id, pending.signal, "opened")
    assert client.wait(waiting.run_id).output == "done"
    assert script.results[0].content.startswith("opened" if asked else "No.")
    assert script.requests[-1][1].parts[0].args == {"path": "a"}


def test_a_tool_that_defers_runs_once_and_times_out_like_an_approval(deploy):
    script, ran = Script(call("job")), []
    agent = script.agent()

    @agent.tool_plain
    def job() -> None:
        ran.append(1)
        raise CallDeferred

    deployment = deploy(agent)
    waiting = run(deployment)
    deployment.advance(timedelta(hours=1))

    assert (waiting.deferred[0].tool, ran, deployment.client.get(waiting.run_id).output) == ("job", [1], "done")
    assert "No result came" in script.results[0].content


def test_without_support_a_client_tool_is_hidden(deploy):
    script = Script(call("open", path="a"))

    assert run(deploy(agent_of(script), deferred_tools_supported=False)).output == "done"
    assert script.infos[0].function_tools == []


def test_the_example_answers_with_this_machines_system(outlast_deploy, capsys):
    client_tool.main(outlast_deploy(client_tool.harness).client)

    assert platform.system() in capsys.readouterr().out
