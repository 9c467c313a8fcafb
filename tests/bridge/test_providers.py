import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent, Tool
from pydantic_ai.models.fallback import FallbackModel

from outlast import Harness, Rules
from outlast.local.wsgi import serving
from tests.bridge.differential import differences, finish_cold
from tests.bridge.providers import INPUT_TOKENS, Anthropic, Bedrock, OpenAI, UnstreamedBedrock
from tests.scripted import run

LOOKUP_THEN_REFUND = [[("lookup", {"order": 7})], [("refund", {"order": 7})]]
every_provider = pytest.mark.parametrize("provider", [OpenAI, Anthropic, Bedrock])


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(provider, **script):
            server = provider(**script)
            server.url = stack.enter_context(serving(server))
            return server

        yield serve


def support(model, refunds=None):
    def lookup(order: int) -> dict:
        return {"order": order, "total": 40}

    def refund(order: int) -> str:
        refunds.append(order)
        return "refunded"

    harness = Harness()
    tools = [Tool(lookup, metadata={"effect": "read_only"}), refund]
    harness.add(Agent(model, name="support", tools=tools), policy=Rules(write="ask"))
    return harness


@every_provider
def test_a_gated_refund_takes_one_request_a_turn_and_is_priced(outlast_deploy, serve, provider):
    server, refunds = serve(provider, rounds=LOOKUP_THEN_REFUND), []
    deployment = outlast_deploy(support(server.model(), refunds))

    [approval] = run(deployment).approvals
    assert (approval.tool, len(server.bodies), refunds) == ("refund", 2, [])
    deployment.client.approve(approval.run_id, approval.signal)
    done = deployment.client.wait(approval.run_id)

    assert (done.output, len(server.bodies), refunds) == ("done", 3, [7])
    assert (done.usage.input_tokens, done.cost_usd_micros) == (3 * INPUT_TOKENS, 3 * server.micros_per_reply)


@every_provider
def test_a_rate_limit_is_retried_only_after_the_time_it_names(outlast_deploy, serve, provider):
    server = serve(provider, errors=[429])
    deployment = outlast_deploy(support(server.model()))
    started = deployment.client.start("support", "hello")

    deployment.advance(29)
    assert len(server.bodies) == 1
    deployment.advance(17)  # with the most jitter

    assert (len(server.bodies), deployment.client.get(started.run_id).output) == (2, "done")


@every_provider
@pytest.mark.parametrize(("status", "requests", "code"), [(500, 4, "model_unavailable"), (400, 1, "model_error")])
def test_only_a_server_error_is_retried(outlast_deploy, serve, provider, status, requests, code):
    server = serve(provider, errors=[status] * 4)

    failed = run(outlast_deploy(support(server.model())), outage_timeout=0)

    assert (failed.status, failed.failure.code, len(server.bodies)) == ("failed", code, requests)


def test_a_fallback_model_asks_each_member_once_an_attempt(outlast_deploy, serve):
    first, second = serve(OpenAI, errors=[500, 500]), serve(Bedrock, errors=[500])
    deployment = outlast_deploy(support(FallbackModel(first.model(), second.model())))
    started = deployment.client.start("support", "hello")

    deployment.drain()
    assert (len(first.bodies), len(second.bodies)) == (1, 1)
    done = deployment.client.wait(started.run_id)

    assert (done.output, len(first.bodies), len(second.bodies)) == ("done", 2, 2)


@pytest.mark.parametrize("provider", [Anthropic, Bedrock, UnstreamedBedrock])
def test_signed_thinking_returns_unchanged_after_an_approval_on_a_new_worker(outlast_deploy, serve, provider):
    server, refunds = serve(provider, rounds=LOOKUP_THEN_REFUND[1:]), []
    deployment = outlast_deploy(support(server.model(), refunds))
    [approval] = run(deployment).approvals

    deployment.redeploy(support(server.model(), refunds))
    deployment.client.approve(approval.run_id, approval.signal)

    assert (deployment.client.wait(approval.run_id).output, refunds) == ("done", [7])
    assert server.bodies[-1]["messages"][1]["content"][:-1] == list(server.thinking)


@dataclass
class Parcel:
    weight: float
    label: bytes


class Order(BaseModel):
    order_id: int = Field(serialization_alias="orderId")


VALUES = {
    "png": BinaryContent(b"\x89PNG\r\n\x1a\n\x00\xff\xfe", media_type="image/png"),
    "bytes": b"\xff\xfe\x00binary",
    "utf8_bytes": b"plain text",
    "zoned": datetime(2026, 3, 29, 2, 30, tzinfo=ZoneInfo("Asia/Kolkata")),
    "set": {1, 2, 3},
    "tuple": (1, "a"),
    "dataclass": Parcel(1.0, b"\xff"),
    "aliased": Order(order_id=7),
    "unsorted": {"zebra": 1, "a": [Order(order_id=8), None], "é": 1e22},
    "mixed": ["a caption", BinaryContent(b"\x89PNG\xfb\xff", media_type="image/png")],
    "nothing": None,
}


@every_provider
def test_rich_results_reach_the_wire_as_under_agent_run_across_restarts(outlast_deploy, serve, provider):
    server = serve(provider, rounds=[[("get", {"name": name}) for name in VALUES], [("get", {"name": "set"})]])

    async def get(name: str):
        return VALUES[name]

    asyncio.run(Agent(server.model(), tools=[get]).run("hello"))
    expected, server.bodies = server.bodies, []
    harness = Harness()
    harness.add(Agent(server.model(), name="support", tools=[get]), prompt_cache_key=False)
    deployment = outlast_deploy(harness)

    done = finish_cold(deployment, lambda: harness, deployment.client.start("support", "hello"))

    assert done.output == "done"
    found = differences(server.bodies, expected)
    assert not found, "\n".join(found[:5])
