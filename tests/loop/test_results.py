import json
import random

import pytest
from pydantic_ai import BinaryContent, ModelResponse, RequestUsage, TextPart, ToolCallPart

from outlast import Rules
from tests.loop.shop import Shop
from tests.scripted import Script, call, run


def returning(deploy, value, **settings):
    """Run a tool that returns or raises `value`, and give the result that the model saw."""
    script, calls = Script(call("fetch")), []
    agent = script.agent()

    @agent.tool_plain
    def fetch():
        calls.append(1)
        if isinstance(value, BaseException):
            raise value
        return value

    deployment = deploy(agent, settings=settings, max_request_bytes=0)
    done = run(deployment)
    assert (done.status, calls) == ("completed", [1])
    json.dumps(deployment.client.messages(done.run_id), allow_nan=False, ensure_ascii=False).encode()
    return script.results[0]


def noise(size):
    return random.Random(size).randbytes(size).hex()[:size]


def nested(depth):
    return [nested(depth - 1)] if depth else []


def test_nul_is_kept_wherever_text_goes(deploy):
    shop = Shop([call("echo", text="a\0"), call("fail"), call("b\0d")], "bye\0")
    agent = shop.agent()
    agent.tool_plain(name="echo")(lambda text: {"k\0": text})

    @agent.tool_plain(metadata={"effect": "read_only"})
    def fail():
        raise ValueError("no\0")

    deployment = deploy(agent, policy=Rules(write="ask"))
    waiting = run(deployment, "hi\0", session="s\0", context={"\0": "\0"})
    deployment.client.edit(waiting.run_id, waiting.approvals[0].signal, {"text": "b\0"})

    assert deployment.client.wait(waiting.run_id).output == "bye\0"
    assert shop.requests[-1][0].parts[0].content == "hi\0"
    assert (shop.results[0].content[0], shop.results[1].content) == ({"k\0": "b\0"}, "ValueError: no\0")
    assert len(list(deployment.client.events(waiting.run_id))) > 8


@pytest.mark.parametrize(
    ("value", "outcome", "seen"),
    [
        ("half \ud800", "success", "half ?"),
        (ValueError("half \ud800"), "failed", "ValueError: half ?"),
        ({"n": float("nan"), "big": 10**30}, "success", '{"n":null,"big":1' + "0" * 30),
        (object(), "failed", "cannot be stored as JSON"),
        (nested(210), "failed", "cannot be stored as JSON"),
        (10**5000, "failed", "cannot be stored as JSON"),
        (SystemExit(1), "failed", "SystemExit"),
    ],
    ids=range(7),
)
def test_no_value_poisons_a_run(deploy, value, outcome, seen):
    result = returning(deploy, value)

    assert (result.outcome, seen in result.model_response_str(wrap_if_error=False)) == (outcome, True)


@pytest.mark.parametrize(
    "reply",
    [
        ToolCallPart("refund", '{"amount": '),
        ToolCallPart("refund", "[1]"),
        ToolCallPart("refund", {"amount": float("inf")}),
        ToolCallPart("", None),
        [TextPart("half \ud800"), ToolCallPart("lookup", {"order": "\ud800"})],
        ToolCallPart("lookup", {"\ud800": nested(300)}),
        ToolCallPart("lookup", {"order": nested(300)}),
        ModelResponse([]),
    ],
    ids=range(8),
)
def test_a_malformed_response_does_not_end_the_run(deploy, reply):
    if not isinstance(reply, ModelResponse):
        reply = ModelResponse(reply if isinstance(reply, list) else [reply], usage=RequestUsage(input_tokens=1))
    shop = Shop(reply)

    assert run(deploy(shop.agent(), policy=Rules(write="ask"))).output == "done"
    assert [ran for ran in shop.ran if ran[0] == "refund"] == []


def test_an_unknown_tool_is_an_error_result_however_often_it_is_called(deploy):
    shop = Shop(*[call("made_up", n=n) for n in range(4)])

    assert run(deploy(shop.agent())).output == "done"
    assert all("Unknown tool name" in result.model_response_str() for result in shop.results)


@pytest.mark.parametrize("size", [300_000, 2 * 1024 * 1024])
def test_a_large_result_within_the_caps_is_offloaded_and_comes_back_whole(deploy, sql, size):
    assert returning(deploy, noise(size), tool_output_limit=0).content == noise(size)
    assert sql("SELECT max(length(payload)) < 2000 FROM outlast.events") == [(True,)]


@pytest.mark.parametrize("size", [2 * 1024 * 1024 + 1, 3_000_000])
def test_a_result_over_the_byte_cap_is_cut_naming_the_tool_and_the_limit(deploy, size):
    content = returning(deploy, noise(size), tool_output_limit=0).content

    assert content.endswith("[`fetch` passed max_result_bytes (2097152)]…[truncated]")
    assert (len(content.encode()), content[:1000]) == (2 * 1024 * 1024, noise(size)[:1000])


@pytest.mark.parametrize(
    ("value", "start"),
    [("é" * 8001, "é" * 8000), (["é"] * 8000, '["é",'), (KeyError("é" * 9000), "KeyError")],
    ids=range(3),
)
def test_text_over_the_character_limit_is_cut(deploy, value, start):
    content = returning(deploy, value).content

    assert content.startswith(start)
    assert content[8000:] == "\n[`fetch` passed tool_output_limit (8000 characters)]…[truncated]"


def test_a_file_over_the_byte_cap_is_refused(deploy):
    result = returning(deploy, BinaryContent(b"x" * 2000, media_type="image/png"), max_result_bytes=1000)

    assert (result.outcome, result.files) == ("failed", [])
    assert "`fetch` passed max_result_bytes (1000)" in result.content
