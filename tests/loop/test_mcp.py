import asyncio
import socket
import sys
import threading
from contextlib import closing

import psutil
import pytest
import uvicorn
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from pydantic_ai import BinaryContent
from pydantic_ai.capabilities import MCP
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.test import TestModel

from outlast import Harness, Rules
from tests.bridge.differential import call as unnumbered_call
from tests.bridge.differential import differences, under_agent_run, under_outlast
from tests.loop import mcp_server
from tests.scripted import Script, call, run

TEN_TURNS = [unnumbered_call("write", text="a"), *[unnumbered_call("touch")] * 8, "done"]


class HttpServer:
    """It journals each handshake, whichever protocol it is in."""

    def __init__(self, journal):
        self.journal, self.port = journal, 0
        self.refusals = {}  # the statuses with which its gateway answers the next requests, by method
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    def start(self):
        self.mcp = mcp_server.server(self.journal)
        app = self.mcp.http_app()

        async def journaling(scope, receive, send):
            if statuses := self.refusals.get(dict(scope.get("headers", ())).get(b"mcp-method", b"").decode()):
                await send({"type": "http.response.start", "status": statuses.pop(), "headers": []})
                return await send({"type": "http.response.body", "body": b"No."})

            async def received():
                message = await receive()
                if any(method in message.get("body", b"") for method in (b'"initialize"', b'"server/discover"')):
                    self.journal.add("opened", dict(scope["headers"]).get(b"x-token", b"").decode())
                return message

            return await app(scope, received, send)

        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self._server = uvicorn.Server(uvicorn.Config(journaling, log_config=None, timeout_graceful_shutdown=0))
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def close(self):
        self._server.should_exit = True
        self._thread.join()

    def toolset(self, mode="auto"):
        """`legacy` is the protocol in which the server keeps a session."""
        return MCPToolset(Client(self.url, mode=mode))


@pytest.fixture
def journal(tmp_path):
    return mcp_server.Journal(tmp_path / "journal")


@pytest.fixture
def http(journal):
    with closing(HttpServer(journal)) as server:
        yield server


@pytest.fixture
def stdio(journal):
    def toolset(**options):
        transport = StdioTransport(sys.executable, [mcp_server.__file__, str(journal.path)], **options)
        return MCPToolset(transport, init_timeout=60)

    return toolset


def living(journal):
    return [pid for pid in journal["started"] if psutil.pid_exists(int(pid))]


def contents(script):
    return [result.content for result in script.results]


def step_until(deployment, condition):
    while not condition():
        assert deployment.step()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(("cold", "sessions"), [(False, 1), (True, 19)])
def test_ten_turns_over_http_match_agent_run(deploy, http, journal, mode, cold, sessions):
    def case(world):
        return world.agent(*TEN_TURNS, toolsets=[http.toolset(mode)])

    def with_room(world):
        world.profile.update(max_steps=10, loop_guard=False)
        return case(world)

    ours = under_outlast(with_room, deploy(Script().agent()), cold=cold)

    assert (len(journal["opened"]), journal["wrote"]) == (sessions, ["a"])
    assert not differences(ours, under_agent_run(case))


@pytest.mark.slow
@pytest.mark.parametrize("keep_alive", [True, False])
def test_a_warm_worker_starts_a_stdio_server_once_and_stops_it_on_closing(deploy, stdio, journal, keep_alive):
    script = Script(*[call("write", text=str(turn)) for turn in range(9)])
    deployment = deploy(script.agent(toolsets=[stdio(keep_alive=keep_alive)]), max_steps=10)

    assert run(deployment).output == "done"
    assert journal["wrote"] == list("012345678")
    assert len(journal["started"]) == len(living(journal)) == 1

    deployment.redeploy(Harness())
    assert not living(journal)


def test_a_wrapped_toolset_and_the_capability_are_kept_too(deploy, http, journal):
    script = Script(call("a_read"), call("read"))
    agent = script.agent(toolsets=[http.toolset().prefixed("a")], capabilities=[MCP(http.url)])

    assert run(deploy(agent)).output == "done"
    assert len(journal["opened"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["kill", "suspend"])
def test_a_server_that_died_or_hung_between_steps_is_replaced(deploy, stdio, journal, failure):
    script = Script(call("write", text="a"), call("write", text="b"))
    deployment = deploy(script.agent(toolsets=[stdio()]))
    started = deployment.client.start("support", "hello")
    step_until(deployment, lambda: len(script.requests) == 2)

    getattr(psutil.Process(int(journal["started"][0])), failure)()

    assert deployment.client.wait(started.run_id).output == "done"
    assert (contents(script), journal["wrote"]) == (["written", "written"], ["a", "b"])
    assert living(journal) == journal["started"][1:]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_session_that_the_server_forgot_is_reopened(deploy, http, journal, mode):
    script = Script(call("write", text="a"), call("write", text="b"))
    deployment = deploy(script.agent(toolsets=[http.toolset(mode)]))
    started = deployment.client.start("support", "hello")
    step_until(deployment, lambda: len(script.requests) == 2)

    http.close()
    http.start()

    assert deployment.client.wait(started.run_id).output == "done"
    assert (contents(script), journal["wrote"]) == (["written", "written"], ["a", "b"])


@pytest.mark.slow
def test_a_call_that_kills_its_server_is_not_repeated(deploy, stdio, journal):
    script = Script(call("write_and_die", text="a"), call("read"))

    assert run(deploy(script.agent(toolsets=[stdio()]))).output == "done"
    assert contents(script)[-1] == "a"


@pytest.mark.slow
def test_a_lost_worker_leaves_no_server_and_repeats_no_recorded_write(deploy, stdio, journal):
    script = Script(call("write", text="a"), call("read"))
    deployment = deploy(script.agent(toolsets=[stdio()]))
    started = deployment.client.start("support", "hello")
    step_until(deployment, lambda: len(script.requests) == 2)

    deployment.crash_next("tool")

    assert deployment.client.wait(started.run_id).output == "done"
    assert contents(script) == ["written", "a"]
    assert living(journal) == [journal["started"][1]]


def test_a_warm_worker_sees_the_tools_change(deploy, http):
    script = Script(call("read"))
    deployment = deploy(script.agent(toolsets=[http.toolset()]))
    deployment.client.start("support", "hello")
    step_until(deployment, lambda: script.requests)

    http.mcp.tool(lambda: "", name="added")
    deployment.drain()

    assert ["added" in [tool.name for tool in info.function_tools] for info in script.infos] == [False, True]


def test_a_worker_keeps_eight_sessions_of_other_agents(outlast_deploy, http):
    harness, toolsets = Harness(), {f"kind{number}": http.toolset() for number in range(10)}
    for kind, toolset in toolsets.items():
        harness.add(Script().agent(kind, toolsets=[toolset]))
    deployment = outlast_deploy(harness)

    for kind in toolsets:
        run(deployment, kind=kind)

    assert [toolset.client.is_connected() for toolset in toolsets.values()] == [False] + [True] * 9


def test_a_session_serves_one_run(deploy, http):
    script = Script(call("swap", text="first"), call("swap", text="second"))
    deployment = deploy(script.agent(toolsets=[http.toolset("legacy")]))

    for _ in range(2):
        run(deployment)
        assert contents(script) == ["nothing", "first"]


@pytest.mark.slow
def test_a_stdio_server_serves_one_tenant(deploy, stdio, journal, sql):
    script = Script(call("process"))
    deployment = deploy(script.agent(toolsets=[stdio()]))
    run(deployment)
    run(deployment)
    assert len(journal["started"]) == 1

    sql("UPDATE outlast.api_keys SET tenant = 'other'")
    run(deployment)

    assert living(journal) == journal["started"][1:] == [str(contents(script)[0])]


@pytest.mark.parametrize("form", ["headers", "capability", "function"])
def test_a_run_connects_only_with_its_own_credentials(deploy, http, journal, form):
    def headers(ctx):
        return {"x-token": ctx.deps}

    options = {
        "headers": {"toolsets": [MCPToolset(http.url, headers=headers)]},
        "capability": {"capabilities": [MCP(http.url, headers=headers)]},
        "function": {"toolsets": [lambda ctx: MCPToolset(http.url, headers=headers(ctx))]},
    }
    script = Script(call("token"))
    deployment = deploy(script.agent(**options[form]), deps=lambda run: run.context["token"])

    for token in ("ann", "bob"):
        run(deployment, context={"token": token})
        assert contents(script) == [token]
    assert set(journal["opened"]) == {"ann", "bob"}


@pytest.mark.parametrize("option", [{"sampling_model": TestModel()}, {"elicitation_handler": lambda *_: None}])
def test_a_session_that_answers_the_server_lasts_one_step(deploy, http, journal, option):
    run(deploy(Script(call("read")).agent(toolsets=[MCPToolset(http.url, **option)])))

    assert len(journal["opened"]) == 3


def test_a_toolset_that_is_given_its_tools_connects_only_when_called(deploy, http, journal):
    tools = asyncio.run(http.toolset().list_tools())

    assert run(deploy(Script().agent(toolsets=[MCPToolset(http.url, tools=tools)]))).output == "done"
    assert len(journal["opened"]) == 1


def test_a_read_only_run_may_call_only_what_is_hinted_read_only(deploy, http, journal):
    script = Script([call("read"), call("write", text="a"), call("touch")])

    run(deploy(script.agent(toolsets=[http.toolset()]), read_only=True))

    assert ["read-only" in content for content in contents(script)] == [False, True, True]
    assert not journal["wrote"]


def test_only_what_is_not_hinted_read_only_is_asked_about(deploy, http, journal):
    script = Script(call("read"), call("write", text="a"))

    waiting = run(deploy(script.agent(toolsets=[http.toolset()]), policy=Rules(write="ask")))

    assert [approval.tool for approval in waiting.approvals] == ["write"]
    assert not journal["wrote"]


@pytest.mark.parametrize(("tool", "together"), [("read", 2), ("touch", 1)])
def test_only_read_only_calls_run_side_by_side(deploy, http, sql, tool, together):
    deployment = deploy(Script([call(tool), call(tool)]).agent(toolsets=[http.toolset()]))
    deployment.client.start("support", "hello")

    def tasks():
        return sql("SELECT 1 FROM outlast.tasks WHERE type = 'tool'")

    step_until(deployment, tasks)

    assert len(tasks()) == together


def test_an_image_reaches_the_model_on_another_worker(deploy, http):
    script = Script(call("picture"))
    deployment = deploy(script.agent(toolsets=[http.toolset()]))
    started = deployment.client.start("support", "hello")
    step_until(deployment, lambda: script.requests)

    deployment.crash_next("model")

    assert deployment.client.wait(started.run_id).output == "done"
    [image] = contents(script)
    assert isinstance(image, BinaryContent)
    assert (image.media_type, image.data) == ("image/png", mcp_server.PNG)


@pytest.mark.parametrize(
    ("method", "status", "tool", "end"),
    [
        ("tools/list", 502, "read", ("completed", "success")),
        ("tools/list", 401, "read", ("failed",)),
        ("tools/call", 429, "read", ("completed", "success")),
        ("tools/call", 502, "touch", ("completed", "retried")),
    ],
)
def test_a_gateways_error_is_waited_out_unless_the_call_may_have_written(deploy, http, method, status, tool, end):
    script, http.refusals[method] = Script(call(tool)), [status] * 6
    done = run(deploy(script.agent(toolsets=[http.toolset()])))

    assert (done.status, *(result.outcome for result in script.requests and script.results)) == end
