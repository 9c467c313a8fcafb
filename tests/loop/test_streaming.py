import asyncio
import json

import httpx2
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelHTTPError, ModelResponse, TextPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from examples import chat
from outlast import AsyncClient, Client, RunNotCompleted
from outlast.loop import live
from tests.loop.test_threads import said
from tests.scripted import Script, call, run

WORDS = [f"{n:03} " * 64 for n in range(4)]  # each fills a batch


class Speaker:
    """A streaming model. After each word it calls `between`, in which a test can read, cancel or fail."""

    def __init__(self, deploy, words=WORDS):
        self.words, self.between, self.requests, self.items, self.cursor = words, lambda n: None, [], [], "0.0.0.0"
        agent = Agent(FunctionModel(self.respond, stream_function=self.stream), name="support")
        self.deployment = deploy(agent)
        self.client = self.deployment.client
        self.run_id = self.client.start("support", "a", stream=True, thread_id="t").run_id
        headers = {"authorization": f"Bearer {self.deployment.api_key}"}
        self.http = httpx2.Client(base_url="http://outlast.test", transport=self.deployment.transport, headers=headers)

    async def stream(self, messages, info):
        for n, word in enumerate(self.words):
            yield word
            self.between(n)

    async def respond(self, messages, info):
        self.requests.append(messages)
        return ModelResponse([TextPart("next")])

    def read(self):
        """A new request each time, as after a reconnect."""
        for item in self.http.get(f"/v1/runs/{self.run_id}/events", params={"cursor": self.cursor}).json()["events"]:
            self.items.append(item)
            self.cursor = item["cursor"]

    def seen(self):
        return [(item["type"], item.get("attempt"), item.get("text")) for item in self.items]


@pytest.mark.parametrize("fault", ["crash", "error"])
def test_a_reader_misses_and_repeats_nothing_and_is_told_to_drop_a_lost_attempt(deploy, sql, fault):
    speaker, errors = Speaker(deploy), [ModelHTTPError(503, "m")] if fault == "error" else []

    def between(n):
        speaker.read()
        if errors and n == 3:
            raise errors.pop()

    speaker.between = between
    if fault == "crash":
        speaker.deployment.crash_next("model")
    assert speaker.client.wait(speaker.run_id).output == "".join(WORDS)
    speaker.read()

    attempts = [[("start", n, None), *(("delta", n, word) for word in WORDS)] for n in (1, 2)]
    assert [item for item in speaker.seen() if item[0] in ("start", "delta")] == attempts[0] + attempts[1]
    recorded = [item for item in speaker.items if item["type"] not in ("start", "delta")]
    assert [item["sequence"] for item in recorded] == list(range(1, len(recorded) + 1))
    assert [item["text"] for item in recorded if item["type"] == "turn_completed"] == ["".join(WORDS)]
    assert sql("SELECT count(*) FROM outlast.previews") == [(0,)]


def test_text_waits_for_a_full_batch_or_the_first_event_after_a_while(monkeypatch):
    written, now = [], [0.0]
    monkeypatch.setattr(live, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    text = live.Live(written.append, turn=0, attempt=1)
    text.start()
    for now[0], piece in [(0, "a"), (0.04, "b"), (0.06, ""), (0.07, "é" * 127), (0.07, "é"), (0.08, "c")]:
        text.add(piece)

    assert [item.get("text") for item in written] == [None, "ab", "é" * 128]


def test_text_that_was_shown_before_a_cancel_stays_on_the_thread_as_interrupted(deploy):
    speaker = Speaker(deploy)
    speaker.between = lambda n: n == 1 and speaker.client.cancel(speaker.run_id)

    assert speaker.client.wait(speaker.run_id).status == "cancelled"
    assert run(speaker.deployment, "b", thread_id="t").output == "next"
    assert said(speaker.requests[0]) == ["a", "".join(WORDS[:2]), "b"]
    assert speaker.requests[0][1].state == "interrupted"


def test_a_model_that_cannot_stream_gives_each_turns_text_and_no_deltas(deploy):
    client = deploy(Script(["Looking.", call("missing")]).agent()).client
    run_id = client.start("support", "a", stream=True).run_id
    items = list(client.stream(run_id))

    assert [item.text for item in items if hasattr(item, "text")] == ["Looking.", "done"]
    assert items[-1].type == "run_ended"
    assert list(client.stream(run_id, items[-2].cursor)) == items[-1:]


def test_a_streamed_turn_may_call_tools(deploy):
    async def stream(messages, info):
        yield "Looking." if len(messages) == 1 else messages[-1].parts[0].content
        if len(messages) == 1:
            yield {1: DeltaToolCall("lookup", "{}")}

    agent = Agent(FunctionModel(stream_function=stream), name="support")
    agent.tool_plain(name="lookup")(lambda: "found")

    assert run(deploy(agent), stream=True).output == "found"


def test_a_link_streams_events_that_resume_and_end_with_no_key(deploy):
    speaker = Speaker(deploy, ["two\n\nlines"])
    link, browser = speaker.client.events_link(speaker.run_id), httpx2.Client(transport=speaker.deployment.transport)
    first = browser.get(link)
    speaker.deployment.drain()
    second = browser.get(link, headers={"last-event-id": "1.0.0.0"})

    def fields(reply, name):
        return [line.removeprefix(f"{name}: ") for line in reply.text.split("\n") if line.startswith(name)]

    assert (first.headers["content-type"], first.headers["access-control-allow-origin"]) == ("text/event-stream", "*")
    assert fields(first, "id") == ["1.0.0.0"]
    assert [json.loads(data).get("text") for data in fields(second, "data")] == ["two\n\nlines", None, None]
    assert browser.get(link, headers={"last-event-id": fields(second, "id")[-1]}).status_code == 204
    keyed = speaker.http.get(f"/v1/runs/{speaker.run_id}/events?after=1", headers={"accept": "text/event-stream"})
    assert keyed.text == second.text

    other = speaker.client.start("support", "b").run_id
    for forged in (link + "0", link.replace("=1", "=2"), link.replace(speaker.run_id, other), link.partition("?")[0]):
        assert browser.get(forged).status_code == 403
    speaker.deployment.advance(3600)
    assert browser.get(link).status_code == 410


def test_the_chat_example_streams_each_answer_on_one_thread(outlast_deploy, capsys):
    deployment = outlast_deploy(chat.harness)
    client = AsyncClient("http://outlast.test", deployment.api_key, transport=deployment.transport)
    asyncio.run(chat.main(client, ["Hello.\n", "\n", "Again.\n"]))

    assert capsys.readouterr().out == "I am scripted, so I always say this.\n" * 2
    assert len({run.thread_id for run in deployment.client.runs()}) == 1


def test_the_async_client_has_every_method_of_the_sync_one():
    assert {name for name in dir(Client) if name[0] != "_"} == {name for name in dir(AsyncClient) if name[0] != "_"}


def test_a_result_is_typed_or_raises_with_the_run(deploy):
    class Order(BaseModel):
        lines: tuple[int, ...]

    deployment = deploy(Script(call("missing"), call("final_result", lines=[1])).agent(output_type=Order))

    assert run(deployment).output_or_raise(Order) == Order(lines=(1,))
    with pytest.raises(RunNotCompleted, match="is stopped: steps_exhausted") as error:
        run(deployment, max_steps=0).output_or_raise(Order)
    assert error.value.run.usage.requests == 1
