"""One harness in which every error, event and stop can be provoked, through the public names alone."""

import itertools
import json
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import psycopg
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    ExternalToolset,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDefinition,
    UserPromptPart,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.function import FunctionModel

from outlast import Client, Harness, Rules, current_call

MIB = 1024 * 1024
URL = "http://outlast.test"


def call(tool, **arguments):
    return ToolCallPart(tool, arguments)


# The model's replies to each input, after which it says "done". `ask <peer>` delegates "hello" to that peer.
REPLIES = {
    "lookup": [call("lookup")],
    "loop": [call("lookup")] * 5,
    "refund": [call("refund", amount=1)],
    "locate": [call("locate")],
    "confirm": [call("confirm")],
    "refuse": [call("refuse")],
    "read": [call("read")],
    "save": [call("save", size=1)],
    "save a lot": [call("save", size=4 * MIB + 1)],
    "later": [call("schedule_followup", prompt="hello", delay_minutes=1)],
    "ramble": [ModelResponse([TextPart("and")], finish_reason="length")],
    "flood": ["x" * 2 * MIB],
    "bad request": [ModelHTTPError(400, "model")],
    "timeout": [ModelHTTPError(408, "model")],
    "bug": [ValueError()],
}


async def respond(messages, info):
    prompts = [(at, p.content) for at, m in enumerate(messages) for p in m.parts if isinstance(p, UserPromptPart)]
    at, said = prompts[-1]
    if any(text == "poison" for _, text in prompts):
        raise ModelHTTPError(400, "model")
    replies = [call("delegate", agent=said[4:], task="hello")] if said.startswith("ask ") else REPLIES.get(said, [])
    reply = [*replies[sum(message.kind == "response" for message in messages[at:]) :], "done"][0]
    if isinstance(reply, Exception):
        raise reply
    if isinstance(reply, ModelResponse):
        return deepcopy(reply)
    part = TextPart(reply) if isinstance(reply, str) else deepcopy(reply)
    return ModelResponse([part], usage=RequestUsage(input_tokens=7, output_tokens=3))


async def break_off(messages, info):
    yield "x" * 300  # enough to be shown at once
    raise ConnectionError


def lookup() -> str:
    return "found"


def read() -> str:
    return "x" * 7000


def confirm() -> None:
    raise ApprovalRequired


def refuse() -> None:
    raise ModelRetry("no")


def refund(amount: int) -> str:
    return "refunded"


def save(size: int) -> None:
    (current_call().workspace / "file").write_bytes(bytes(size))


def broken(*_):
    raise ConnectionError


def _spoil_the_output(ctx, *, result):
    result.output = 1
    return result


class App:
    """A deployment of the harness. `deploy` takes a harness and a deployment's options."""

    def __init__(self, deploy, **options):
        self.proposal = {}  # what a refine run's composer proposes
        self.consolidate = lambda: '{"facts": []}'  # gives a pass's reply
        self.live = []  # the live text that a case has caught
        self.harness = self._harness(next_release=False)
        self.deployment = deploy(self.harness, chain=True, **options)
        self.client = self.deployment.client

    def _harness(self, *, next_release):
        """The next release has lost an agent and a scorer, and has another `changing`."""

        def agent(name, *tools, **options):
            tools = [Tool(tool, metadata={"effect": "read_only"}, max_retries=0) for tool in tools]
            return Agent(FunctionModel(respond), name=name, tools=tools, **options)

        def propose(messages, info):
            return ModelResponse([TextPart(json.dumps(self.proposal if info.instructions.startswith("!") else {}))])

        harness = Harness(
            models={"proposer": FunctionModel(propose)},
            refine={"proposer": "proposer", "templates": {"compose": "!"}},
            prices={"function:function:respond:": {"input": 1, "output": 1}},
            consolidation={"every": 30 * 86_400},
        )
        client_tools = ExternalToolset([ToolDefinition(name="locate")])
        harness.add(
            agent("support", lookup, read, confirm, refuse, refund, toolsets=[client_tools]),
            policy=Rules(tools={"refund": "ask"}),
            allow_history=True,
        )
        keeper = agent("keeper")
        keeper.tool_plain(metadata={"uses_workspace": True})(save)
        episodes = {"model": FunctionModel(lambda *_: ModelResponse([TextPart(self.consolidate())]))}
        harness.add(keeper, memory=True, episodes=episodes, workspace=True, mesh="desk")
        harness.add(agent("learner"), memory={"blocks": {"memory": 20}}, episodes=episodes | {"trigger": 1})
        harness.add(agent("plain"))
        steps = itertools.count()
        harness.add(agent("blinking", lookup), deps=lambda run: broken() if next(steps) == 1 else None)
        harness.add(agent("private"), tenant="acme")
        harness.add(agent("uncapped"), max_request_bytes=0)
        harness.add(agent("booking"), followups=True, deliver=broken)
        harness.add(agent("reporting"), deliver="webhook")
        harness.add(agent("cached"), response_cache=True)
        harness.add(agent("resetting", read), context_reset={"max_resets": 1}, max_request_bytes=8000)
        harness.add(agent("spoiled", capabilities=[Hooks(after_run=_spoil_the_output)]))
        harness.add(agent("inputless"), input_factory=lambda run, deps: "")
        harness.add(Agent(FunctionModel(stream_function=break_off), name="flaky"), model_recovery={"max_attempts": 2})
        harness.add(agent("lead"), mandate={"peers": ["plain", "shallow", "paused", "absent"]})
        harness.add(agent("shallow"), mandate={"max_depth": 0})
        harness.peer("shallow", "shallow/a")
        harness.peer("paused", "plain/paused", reply_timeout=60)
        harness.peer("absent", "plain/absent")
        harness.schedule("quiet", "plain", every=30 * 86_400, precheck=lambda run: False)
        harness.scorer("buggy", lambda attempt: 1 / 0)
        harness.scorer("judge", broken, judge=True)
        if next_release:
            harness.add(agent("changing"), heartbeat={"every": 30 * 86_400})
        else:
            harness.add(agent("changing", lookup), memory=True, episodes=True)
            harness.add(agent("retired"))
            harness.scorer("retired", broken)
        return harness

    @contextmanager
    def next_release(self):
        self.deployment.redeploy(self._harness(next_release=True))
        try:
            yield
        finally:
            self.deployment.redeploy(self.harness)

    def run(self, input="hello", kind="support", **settings):
        return self.wait(self.client.start(kind, input, **settings))

    def wait(self, run):
        return self.client.wait(run.run_id, timeout=1)  # the first wait runs the deployment, however long that takes

    def child(self, run, name):
        return self.client.get(f"{run.run_id}:{name}")

    def tell(self, agent_id, input="hello", **options):
        """Returns the run that took the message, once nothing more is due."""
        receipt = self.client.send(agent_id, input, **options)
        self.deployment.drain()
        return self.client.get(self.client.receipt(agent_id, receipt.id).run_id)

    def client_with(self, role, **options):
        return Client(URL, self.client.create_key(role, **options).key, transport=self.deployment.transport)

    def http(self, method, path, headers=None, **options):
        """For what the client would not send, or would retry."""
        headers = {"x-api-key": self.deployment.api_key} if headers is None else headers
        return httpx2.Client(base_url=URL, transport=self.deployment.transport).request(
            method, path, headers=headers, **options
        )

    def sql(self, statement, *params):
        with psycopg.connect(self.deployment._database_url, autocommit=True) as connection:
            connection.execute(statement, params or None)


@contextmanager
def webhook():
    """Yields a deployment's options, and the bodies that were posted. The first post of each type is refused."""
    posted = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            is_first = all(each["type"] != body["type"] for each in posted)
            posted.append(body)
            self.send_response_only(503 if is_first else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield {"webhook_url": f"http://127.0.0.1:{server.server_port}", "webhook_secret": "c2VjcmV0"}, posted
        finally:
            server.shutdown()
