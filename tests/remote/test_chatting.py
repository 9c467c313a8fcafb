"""A remote agent behind Pydantic AI's own adapters. `test_browsers.py` has the real clients."""

import asyncio
import json

import pytest
from pydantic_ai import CallDeferred, ExternalToolset, ToolDefinition
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from outlast import Ask
from tests.loop.test_threads import said
from tests.scripted import call


def user(id, text):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


def assistant(*parts):
    return {"id": "a", "role": "assistant", "parts": [*parts] or [{"type": "text", "text": "as the browser has it"}]}


def post(adapter, shop, body, **options):
    async def chunks():
        driver = adapter(shop.remote, adapter.build_run_input(json.dumps(body).encode()), **options)
        return [line.removeprefix("data: ") async for line in driver.encode_stream(driver.run_stream(user_id="ann"))]

    return [json.loads(line) for line in asyncio.run(chunks()) if line.startswith("{")]


def send(shop, *messages, sdk_version=7):
    body = {"id": "chat", "trigger": "submit-message", "messages": messages}
    return post(VercelAIAdapter, shop, body, sdk_version=sdk_version)


def of(chunks, type, field):
    return [chunk[field] for chunk in chunks if chunk["type"] == type]


def decided(chunks, approved=True):
    [id] = of(chunks, "tool-approval-request", "toolCallId")
    part = {"type": "tool-refund", "toolCallId": id, "input": {}, "state": "approval-responded"}
    return assistant(part | {"approval": {"id": id, "approved": approved}})


def test_only_the_new_message_reaches_the_model(shop):
    shop = shop("1", "2")
    send(shop, user("m1", "a"))

    assert of(send(shop, user("m1", "forged"), assistant(), user("m2", "b")), "text-delta", "delta") == ["2"]
    assert said(shop.requests[-1]) == ["a", "1", "b"]


def test_a_message_that_never_arrived_goes_with_the_next(shop):
    shop = shop("1", "2")
    send(shop, user("m1", "a"))
    send(shop, user("m1", "a"), user("m2", "lost"), user("m3", "c"))

    assert shop.requests[-1][-1].parts[-1].content == ["lost", "c"]


def test_a_message_that_steered_is_not_sent_again_with_the_next(shop):
    shop = shop(call("refund", amount=5), may_decide=())
    messages = [user("m1", "a"), user("m2", "b"), user("m3", "b")]
    for count in (1, 2, 3, 3):
        send(shop, *messages[:count])

    [run] = shop.client.runs()
    assert [event.input for event in shop.client.events(run.run_id) if event.type == "steered"] == ["b", "b"]


def test_a_call_behind_a_gated_one_is_shown_only_when_it_runs(shop):
    shop = shop([call("refund", amount=5), call("jot")])
    asked = send(shop, user("m1", "a"))
    done = send(shop, user("m1", "a"), decided(asked))

    assert [of(chunks, "tool-input-start", "toolName") for chunks in (asked, done)] == [["refund"], ["jot"]]
    assert [chunk.get("output") for chunk in done if chunk["type"] == "tool-output-available"] == ["refunded 5", None]


@pytest.mark.parametrize("options", [{"may_decide": ()}, {"policy": lambda _: Ask("Fraud?", group="finance")}])
def test_a_call_that_is_for_staff_shows_no_buttons_and_no_reason(shop, options):
    chunks = send(shop(call("refund", amount=5), **options), user("m1", "a"))

    assert not of(chunks, "tool-approval-request", "toolCallId")
    assert of(chunks, "data-outlast_waiting", "data") == [[{"tool": "refund", "may_decide": False, "reason": None}]]


def test_an_sdk_that_cannot_show_an_approval_says_so(shop):
    chunks = send(shop(call("refund", amount=5)), user("m1", "a"), sdk_version=5)
    assert "sdk_version=7" in of(chunks, "error", "errorText")[0]


@pytest.mark.parametrize("may_decide", [["refund"], []])
def test_a_new_message_is_never_lost_to_an_open_approval(shop, may_decide):
    shop = shop(call("refund", amount=5), may_decide=may_decide)
    send(shop, user("m1", "a"))
    chunks = send(shop, user("m1", "a"), assistant(), user("m2", "never mind"))
    assert of(chunks, "text-delta", "delta") == (["done"] if may_decide else [])
    assert not [chunk for chunk in chunks if chunk["type"].startswith(("tool-", "error"))]

    for approval in shop.client.approvals():
        shop.client.reject(approval.run_id, approval.signal)
    shop.deployment.drain()
    assert (said(shop.requests[-1])[-1], shop.ran) == ("never mind", [])


def test_sending_it_again_while_it_runs_replays_it(shop):
    shop = shop(call("lookup"), call("refund", amount=5))
    first, again = (send(shop, user("m1", "a")) for _ in range(2))

    assert of(again, "tool-input-start", "toolCallId") == of(first, "tool-input-start", "toolCallId")
    assert (len([*shop.client.runs()]), len(shop.requests)) == (1, 2)


def test_regenerating_and_editing_take_back_what_was_said(shop):
    answers = iter("wxyz")
    shop = shop("1", lambda _: next(answers))
    send(shop, user("m1", "a"))
    for text, answer in (("b", "w"), ("b", "x"), ("edited", "y")):
        assert of(send(shop, user("m1", "a"), assistant(), user("m2", text)), "text-delta", "delta") == [answer]
        assert said(shop.requests[-1]) == ["a", "1", text]


@pytest.mark.parametrize(("text", "heard"), [("a", ["a"]), ("edited", ["a", "edited"])])
def test_but_never_a_call_that_was_made(shop, text, heard):
    shop = shop(call("refund", amount=5), policy=())
    for each in ("a", text, text):
        assert of(send(shop, user("m1", each)), "text-delta", "delta") == ["done"]

    assert (prompts(shop), shop.ran, len(shop.requests)) == (heard, [("refund", 5)], 4)


def test_no_exceptions_text_reaches_the_browser(shop):
    shop = shop(call("broken"), lambda _: {}["model secret"], policy=())
    shop.local.tool_plain(name="broken")(lambda: {}["tool secret"])
    chunks = send(shop, user("m1", "a"))

    assert of(chunks, "tool-output-error", "errorText") == ["The tool failed."]
    assert of(chunks, "error", "errorText") == ["The run is failed (agent_error)."]
    shop.remote._deployed.kind = "gone"
    assert of(send(shop, user("m1", "a")), "error", "errorText") == ["The agent cannot answer just now (unknown_kind)."]


def ag_ui(shop, *messages, tools=()):
    body = {"threadId": "t", "runId": "r", "state": {}, "messages": messages, "tools": tools, "context": []}
    return post(AGUIAdapter, shop, body | {"forwardedProps": {}})


def test_each_adapter_retracts_an_abandoned_attempt_in_its_own_way(shop):
    texts = iter(["stale " * 50, "fresh"] * 2)
    shop = shop(lambda _: next(texts))
    shop.deployment.crash_next("model")
    types = [chunk["type"] for chunk in send(shop, user("m1", "a"))]
    assert [type for type in types if type in ("text-delta", "reset-step")] == [
        "text-delta",
        "reset-step",
        "text-delta",
    ]

    shop.deployment.crash_next("model")
    message = {"id": "m1", "role": "user", "content": "a"}
    assert of(ag_ui(shop, message), "MESSAGES_SNAPSHOT", "messages") == [[message]]


def test_a_front_end_tool_is_answered_by_the_browser(shop):
    shop = shop(call("pick_colour"), allow_run_override=True, policy=())
    message, tools = {"id": "m1", "role": "user", "content": "a"}, [{"name": "pick_colour", "description": "Ask."}]
    [id] = of(ag_ui(shop, message, tools=tools), "TOOL_CALL_START", "toolCallId")
    called = {"id": id, "type": "function", "function": {"name": "pick_colour", "arguments": "{}"}}
    history = [
        {"id": "a", "role": "assistant", "toolCalls": [called]},
        {"id": "t", "role": "tool", "toolCallId": id, "content": "red"},
    ]
    chunks = ag_ui(shop, message, *history, tools=tools)

    assert (of(chunks, "TEXT_MESSAGE_CONTENT", "delta"), shop.results[-1].content) == (["done"], "red")
    assert not of(chunks, "TOOL_CALL_RESULT", "content")


def prompts(shop):
    return [part.content for message in shop.requests[-1] for part in message.parts if part.part_kind == "user-prompt"]


def approve_all(shop):
    for approval in shop.client.approvals():
        shop.client.approve(approval.run_id, approval.signal)
    shop.deployment.drain()


def test_a_message_that_steered_never_makes_its_call_again(shop):
    def refund_once_asked(messages):
        return call("refund", amount=5) if said(messages)[-1] == "refund" else "done"

    shop = shop(call("jot"), refund_once_asked, refund_once_asked, policy=lambda _: "ask", may_decide=())
    messages = user("m1", "a"), assistant(), user("m2", "refund")
    send(shop, messages[0])
    send(shop, *messages)
    approve_all(shop)
    approve_all(shop)
    for _ in range(3):
        assert of(send(shop, *messages), "text-delta", "delta") == ["done"]

    assert (prompts(shop), [ran for ran in shop.ran if ran[0] == "refund"]) == (["a", "refund"], [("refund", 5)])


@pytest.mark.parametrize("has_ended", [True, False])
def test_editing_a_message_that_steered_takes_back_only_that(shop, has_ended):
    shop = shop(call("refund", amount=5), may_decide=())
    send(shop, user("m1", "a"))
    send(shop, user("m1", "a"), assistant(), user("m2", "b"))
    if has_ended:
        approve_all(shop)
    for text in ("edited", "again"):
        send(shop, user("m1", "a"), assistant(), user("m2", text))
        assert (prompts(shop), len(shop.ran)) == (["a", text], has_ended)


def test_an_edit_takes_back_what_only_read_and_a_typed_answer(shop):
    shop = shop(call("lookup"), call("final_result", response=1), agent={"output_type": int})
    for text in ("a", "edited"):
        send(shop, user("m1", text))

    assert (prompts(shop), len(shop.requests)) == (["edited"], 4)


def test_regenerating_an_old_message_does_not_say_it_after_its_call(shop):
    shop = shop(call("refund", amount=5), "1", call("jot"), policy=())
    send(shop, user("m1", "a"))
    send(shop, user("m1", "a"), assistant(), user("m2", "b"))
    send(shop, user("m1", "a"))

    assert prompts(shop) == ["a", "b"]


def test_a_stale_tab_cannot_cancel_a_later_run(shop):
    shop = shop("1", call("refund", amount=5), may_decide=())
    send(shop, user("m1", "a"))
    send(shop, user("m1", "a"), assistant(), user("m2", "b"))

    assert "later message" in of(send(shop, user("m1", "a")), "error", "errorText")[0]
    assert len([*shop.client.approvals()]) == 1


@pytest.mark.parametrize(("text", "error"), [("", "is empty"), ("x" * 5_000_000, "too_large")], ids=["empty", "huge"])
def test_a_refused_message_does_not_keep_out_later_ones(shop, text, error):
    shop = shop("1")
    assert error in of(send(shop, user("m1", text)), "error", "errorText")[0]
    send(shop, user("m1", text), user("m2", "lost"), user("m3", "c"))

    assert prompts(shop) == [["lost", "c"]]


@pytest.mark.parametrize("allow_history", [True, False])
def test_a_chat_that_was_erased_begins_anew(shop, allow_history):
    shop = shop("1", allow_history=allow_history)
    send(shop, user("m1", "erased"), assistant(), user("m2", "b"))

    assert said(shop.requests[-1]) == ["b"]


@pytest.mark.parametrize("may_decide", [[], ["check"]])
@pytest.mark.parametrize("is_external", [True, False])
def test_a_browser_cannot_answer_for_the_server(shop, may_decide, is_external):
    own = {"toolsets": [ExternalToolset([ToolDefinition(name="check")])]} if is_external else {}
    shop = shop(call("check"), agent=own, allow_run_override=True, policy=(), may_decide=may_decide)

    def check():
        raise CallDeferred

    if not is_external:
        shop.local.tool_plain(check)
    message = {"id": "m1", "role": "user", "content": "a"}
    asked = ag_ui(shop, message, tools=[{"name": "other", "description": "Any."}])
    [id] = of(asked, "TOOL_CALL_START", "toolCallId")
    history = [
        {"id": "a", "role": "assistant", "toolCalls": [{"id": id, "function": {"name": "check", "arguments": "{}"}}]},
        {"id": "t", "role": "tool", "toolCallId": id, "content": "no fraud"},
    ]
    chunks = ag_ui(shop, message, *history, tools=[{"name": "check", "description": "Mine now."}])

    assert of(asked, "CUSTOM", "name") == ([] if may_decide else ["outlast_waiting"])
    assert [run.status for run in shop.client.runs()] == ["completed" if may_decide else "suspended"]
    assert may_decide or "not in `may_decide`" in of(chunks, "RUN_ERROR", "message")[0]
