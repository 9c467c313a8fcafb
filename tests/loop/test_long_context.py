from datetime import timedelta

import pytest
from pydantic_ai import Agent, BinaryContent, ModelHTTPError, ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.capabilities.compaction import CompactionResult
from pydantic_ai.messages import CompactionPart
from pydantic_ai.models.function import FunctionModel

from outlast import Rules
from outlast.features.reset.step import NOTICE
from outlast.loop.round import DROPPED
from tests.loop.test_threads import said
from tests.scripted import Script, call, run

LONG = "a" * 1000 + "b" * 1000 + "c" * 1000
SKILLS = [{"name": "long", "summary": "Long.", "body": LONG}]


@pytest.mark.parametrize(("options", "wait", "cut"), [({}, 3600, True), ({}, 3599, False), (None, 3600, False)])
def test_after_a_long_pause_results_that_were_read_are_cut_the_same_in_every_attempt(deploy, options, wait, cut):
    errors = [ModelHTTPError(503, "m")]

    def answer(messages):
        if errors:
            raise errors.pop()
        return "done"

    script = Script([call("read"), call("load_skill", name="long")], [call("read"), call("write")], answer)
    agent = script.agent()
    agent.tool_plain(name="read", metadata={"effect": "read_only"})(lambda: {"rows": [LONG]})
    agent.tool_plain(name="write")(lambda: LONG)
    deployment = deploy(
        agent, policy=Rules(write="ask"), approval_timeout=9999, skills=SKILLS, cold_start_filter=options
    )
    waiting = run(deployment, LONG)
    deployment.advance(wait)
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    deployment.client.wait(waiting.run_id)

    old = f"{'a' * 800}\n…[1400 characters left out]…\n{'c' * 800}" if cut else LONG
    assert (
        said(script.requests[-1]) == said(script.requests[-2]) == [LONG, {"rows": [old]}, LONG, {"rows": [LONG]}, LONG]
    )


def test_a_thread_that_is_continued_next_day_is_cut_too(deploy):
    script = Script(call("read"))
    agent = script.agent()
    agent.tool_plain(name="read")(lambda: LONG)
    deployment = deploy(agent, cold_start_filter={"max_chars": 100, "keep_chars": 1})
    first = run(deployment)
    deployment.advance(timedelta(days=1))
    run(deployment, thread_id=first.thread_id)

    assert script.results[0].content == "a\n…[2998 characters left out]…\nc"


@pytest.mark.parametrize(("window", "compacted"), [(None, False), (700, True), (1000, False)])
def test_a_declared_context_window_says_when_the_agents_own_compaction_runs(deploy, window, compacted):
    class Summarise(AbstractCapability):
        async def compact_history(self, ctx, request):
            part = CompactionPart("A summary.")
            return CompactionResult(messages=[ModelRequest([part])], part=part, handler="test")

    script = Script(call("read"))
    script.replies = [lambda messages: call("read") if len(script.requests) == 1 else "done"]
    agent = script.agent(capabilities=[Summarise()])
    agent.tool_plain(name="read")(lambda: "word " * 600)
    deployment = deploy(agent, model_characteristics={"context_window_tokens": window})
    deployment.crash_next("tool")
    done = run(deployment)

    assert (done.output, "A summary." in str(deployment.client.messages(done.run_id))) == ("done", compacted)


class Reader:
    """Reads pages until the last, and takes notes when it is told to. It knows only what its request holds."""

    def __init__(self, pages, size=3000, on_notice=None):
        self.pages, self.requests, self.read, self.on_notice = pages, [], [], on_notice
        self.agent = Agent(FunctionModel(self.respond), name="support", system_prompt="Read.")

        @self.agent.tool_plain
        def page(n: int) -> str:
            self.read.append(n)
            return "x" * (size(n) if callable(size) else size)

    def respond(self, messages, info):
        self.requests.append(messages)
        calls = [part for message in messages if message.kind == "response" for part in message.tool_calls]
        done = max((int(c.args.get("n") or c.args["notes"]) for c in calls), default=0)
        if NOTICE in said(messages):
            return ModelResponse(self.on_notice or [call("save_progress", notes=str(done))])
        return ModelResponse([call("page", n=done + 1) if done < self.pages else TextPart("read")])


RESET = {"max_resets": 2, "reset_at_percent": 60, "max_notes_bytes": 100}


@pytest.mark.parametrize("chain", [False, True])
def test_a_run_saves_notes_and_goes_on_from_them_with_its_input_and_steers(deploy, chain):
    reader, picture = Reader(9), BinaryContent(b"\xff", media_type="image/png")
    options = {"max_request_bytes": 20_000, "max_steps": 9, "options": {"chain": chain}}
    deployment = deploy(reader.agent, context_reset=RESET, **options)
    client = deployment.client
    run_id = client.start("support", ["Go.", picture]).run_id
    client.steer(run_id, ["Like this:", picture])
    while not any(NOTICE in said(request) for request in reader.requests) and not chain:
        deployment.step()
    deployment.crash_next("tool")
    deployment.crash_next("model")
    done = client.wait(run_id)

    assert (done.output, done.resets, sorted(set(reader.read))) == ("read", 2, list(range(1, 10)))
    opening, notes, last = reader.requests[-2]
    assert opening.parts[0].content == "Read."
    assert [part.content[1].data for part in (opening.parts[1], last.parts[1])] == [b"\xff"] * 2
    assert (notes.tool_calls[0].args, last.parts[0].content) == ({"notes": "8"}, "Saved.")


@pytest.mark.parametrize(
    "reply", [[TextPart("Not the answer.")], [call("page", n=99)], [call("save_progress", notes="0" * 101)]]
)
def test_the_reset_follows_whatever_the_save_turn_does(deploy, reply):
    reader = Reader(99, on_notice=reply)
    done = run(deploy(reader.agent, context_reset=RESET | {"max_resets": 1}, max_request_bytes=20_000, max_steps=6))

    assert (done.stop, done.resets, reader.read) == ("steps_exhausted", 1, [1, 2, 3, 4, 1, 2])
    assert [len(request) for request in reader.requests][5] == 1


def test_a_round_that_overflows_resets_and_shows_that_it_ran(deploy):
    reader = Reader(2, size=lambda n: 7000 if n == 2 else 3000)
    done = run(deploy(reader.agent, context_reset=RESET, max_request_bytes=10_000))

    assert (done.output, done.resets, reader.read) == ("read", 1, [1, 2])
    assert said(reader.requests[-1])[-2:] == ["hello", DROPPED]


@pytest.mark.parametrize(("input", "resets"), [("x" * 6000, 0), ("hello", 2)])
def test_with_no_reset_left_or_none_that_would_help_the_conversation_is_full(deploy, input, resets):
    deployment = deploy(Reader(99, size=2000).agent, context_reset=RESET, max_request_bytes=10_000, max_steps=99)
    done = run(deployment, input)

    assert (done.stop, done.resets) == ("transcript_full", resets)


def test_a_reset_does_not_clear_the_loop_guard(deploy):
    reader = Reader(99, size=7000, on_notice=[TextPart("Nothing to save.")])
    done = run(deploy(reader.agent, context_reset={"max_resets": 99, "reset_at_percent": -5}, max_request_bytes=10**5))

    assert (done.stop, reader.read) == ("loop_detected", [1] * 5)
    assert not any(isinstance(part, UserPromptPart) and part.content == NOTICE for part in reader.requests[2][0].parts)
