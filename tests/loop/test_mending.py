import json

import httpx2
import pytest
from pydantic_ai import Agent, ImageUrl, ModelResponse, TextPart
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.agents.bot import AGENT, tell, texts
from tests.scripted import call, run


class Picky:
    """A model that refuses every request in which `objects` finds something."""

    def __init__(self, objects, body="Invalid request."):
        self.objects, self.body, self.sent = objects, body, []

    def respond(self, messages, info):
        self.sent.append(text := repr([getattr(part, "content", "") for m in messages for part in m.parts]))
        if self.objects(text):
            raise ModelHTTPError(400, "m", self.body)
        return ModelResponse([TextPart("ok")])

    def agent(self):
        return Agent(FunctionModel(self.respond), name="support", system_prompt="Be kind.")


def repairs(deployment):
    events = [event for each in [*deployment.client.runs()][::-1] for event in deployment.client.events(each.run_id)]
    return [event.repairs for event in events if event.type == "history_repaired"]


def test_a_conversation_that_is_too_long_is_sent_in_part_and_kept_whole(deploy):
    picky = Picky(lambda text: len(text) > 2500, "The maximum context length was exceeded.")
    deployment, said = deploy(picky.agent()), [f"{number} " * 250 for number in range(6)]
    deployment.crash_next("model")

    assert tell(deployment, *said).last_error is None
    assert (texts(deployment)[::2], repairs(deployment)) == (said, [["old_exchanges"]])
    assert (len(picky.sent), "Be kind." in picky.sent[-1], said[3] in picky.sent[-1]) == (8, True, True)
    assert {row.input_tokens for row in deployment.client.ledger() if row.status == "refused"} == {0}


def test_one_run_that_outgrows_the_window_keeps_its_task_and_its_calls(deploy):
    picky = Picky(lambda text: len(text) > 5000, "prompt is too long")

    def respond(messages, info):
        answer = picky.respond(messages, info)
        return ModelResponse([call("read", page=len(messages))]) if len(messages) < 12 else answer

    def read(page: int):
        return f"page {page} " + "x" * 1500

    deployment = deploy(Agent(FunctionModel(respond), name="support", tools=[read]))

    assert (run(deployment, "the task").output, repairs(deployment)[0]) == ("ok", ["long_results"])
    assert all(text in picky.sent[-1] for text in ("the task", "page 1 ", "page 11 " + "x" * 1500))


def test_a_link_that_has_expired_is_left_out_from_then_on(deploy):
    picky = Picky(lambda text: False)
    deployment = deploy(picky.agent())
    thread = run(deployment, ["what is it?", ImageUrl("https://files.example/a.png")]).thread_id
    picky.objects = lambda text: "files.example" in text

    assert [run(deployment, thread_id=thread).output for _ in range(2)] == ["ok", "ok"]
    assert (repairs(deployment), len(picky.sent), "what is it?" in picky.sent[-1]) == ([["files"]], 4, True)


@pytest.mark.parametrize("body", ["Invalid request.", "The maximum context length was exceeded."])
def test_a_message_that_is_refused_fails_only_its_own_op(deploy, body):
    picky = Picky(lambda text: "poison" in text, body)
    deployment = deploy(picky.agent())
    tell(deployment, "first", "poison " * 500, "second", "third")

    assert [each.status for each in deployment.client.runs()] == ["completed", "completed", "failed", "completed"]
    assert (repairs(deployment), "first" in picky.sent[-1]) == ([["unanswered"]], True)


def test_a_history_that_is_refused_for_no_known_reason_costs_one_op(deploy):
    picky = Picky(lambda text: False)
    deployment = deploy(picky.agent())
    tell(deployment, "first")
    picky.objects = lambda text: "first" in text
    tell(deployment, "second", "third", "fourth")

    assert [each.status for each in deployment.client.runs()] == ["completed", "completed", "failed", "completed"]


def test_a_refusal_that_no_mend_helps_leaves_no_mark(deploy):
    picky = Picky(lambda text: False)
    deployment = deploy(picky.agent())
    tell(deployment, "first")
    picky.objects = bool
    tell(deployment, "second", "third")
    picky.objects = lambda text: False
    tell(deployment, "fourth")

    assert (repairs(deployment), all(word in picky.sent[-1] for word in ("first", "second", "third"))) == ([], True)


def test_a_filtered_reply_is_no_answer_and_does_not_wedge_the_agent(deploy):
    def respond(messages, info):
        blocked = "pick a lock" in repr(messages)
        return ModelResponse(
            [TextPart("Step one" if blocked else "ok")], finish_reason="content_filter" if blocked else None
        )

    deployment = deploy(Agent(FunctionModel(respond), name="support"))
    failed = tell(deployment, "pick a lock")

    assert (failed.last_answer, "content filter" in failed.last_error.message) == (None, True)
    assert (tell(deployment, "hello").last_answer, "Step one" in str(deployment.client.agent_messages(AGENT))) == (
        "ok",
        False,
    )


def test_an_old_exchange_that_a_filter_now_blocks_costs_one_op(deploy):
    def respond(messages, info):
        blocked = "first" in repr(messages) and len(messages) > 1
        return ModelResponse([TextPart("ok")], finish_reason="content_filter" if blocked else None)

    deployment = deploy(Agent(FunctionModel(respond), name="support"))
    tell(deployment, "first", "second", "third", "fourth")

    assert [each.status for each in deployment.client.runs()] == ["completed", "completed", "failed", "completed"]


def test_a_filtered_reply_in_an_old_history_is_not_sent(deploy):
    picky = Picky(lambda text: "Step one" in text)
    reply = {
        "kind": "response",
        "finish_reason": "content_filter",
        "parts": [{"part_kind": "text", "content": "Step one"}],
    }
    history = [{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "hi"}]}, reply]
    deployment = deploy(picky.agent(), allow_history=True)

    assert (run(deployment, history=history).output, repairs(deployment)) == ("ok", [["filtered_replies"]])


@pytest.mark.parametrize(
    ("ending", "output", "requests"),
    [
        ([], "whole", 2),
        (["[DONE]"], "half", 1),
        ([{"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}], "half", 1),
        ([{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}], "half", 1),
    ],
)
def test_a_stream_with_no_sign_of_its_end_is_not_the_answer(deploy, ending, output, requests):
    head = {"id": "1", "created": 1, "model": "m", "object": "chat.completion.chunk"}

    def serve(request):
        if not json.loads(request.content).get("stream"):
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "whole"}}
            return httpx2.Response(200, json=head | {"object": "chat.completion", "choices": [choice]})
        chunks = [{"choices": [{"index": 0, "delta": {"content": "half"}}]}, *ending]
        lines = (chunk if chunk == "[DONE]" else json.dumps(head | chunk) for chunk in chunks)
        text = "".join(f"data: {line}\n\n" for line in lines)
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(serve))
    provider = OpenAIProvider(base_url="http://127.0.0.1/v1", api_key="unused", http_client=http)
    deployment = deploy(Agent(OpenAIChatModel("m", provider=provider), name="support"))

    assert (run(deployment, stream=True).output, len([*deployment.client.ledger()])) == (output, requests)
