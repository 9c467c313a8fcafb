import json
from dataclasses import dataclass

import httpx2
import pytest
from pydantic_ai import CustomEvent, RunContext, ThinkingPart

from outlast import Harness, Rules
from outlast.api import stream
from outlast.loop.live import MAX_EMITTED_BYTES
from tests.agents.bot import Bot
from tests.commands import commands
from tests.mesh.team import ask, peers
from tests.remote.conftest import StreamingShop
from tests.scripted import call, run


@dataclass(kw_only=True)
class Progress(CustomEvent):
    note: str


@pytest.fixture
def searching(deploy):
    shop = StreamingShop([ThinkingPart("Hm."), "Looking.", call("search", "c1", where="attic")], "Found.")
    agent = shop.agent()

    @agent.tool(metadata={"effect": "read_only"})
    async def search(ctx: RunContext, where: str) -> dict:
        for note in (where, "x" * MAX_EMITTED_BYTES):
            await ctx.emit(Progress(note=note))
        return {"found": True}

    return deploy(agent)


def read(deployment, run_id, cursor="0.0.0.0", full=True):
    """What there is now."""
    params = {"cursor": cursor, "full": full}
    return deployment.client._request("GET", f"/v1/runs/{run_id}/events", params=params)["events"]


def test_live_items_are_there_while_a_step_is_in_flight_and_only_for_those_who_ask(searching):
    run_id = searching.client.start("support", "hi", stream=True).run_id
    for step in ("model", "tool"):
        searching.crash_next(step)
    searching.drain()
    assert [(item["type"], item.get("text")) for item in read(searching, run_id)[1:]] == [
        *(("start", None), ("thinking", "Hm."), ("delta", "Looking."), ("call", '{"where": "attic"}'))
    ]
    assert [item["type"] for item in read(searching, run_id, full=False)] == ["run_started", "start", "delta"]

    while (last := read(searching, run_id)[-1])["type"] != "emitted":
        searching.advance(20)
    assert (last["position"], last["event"]["note"]) == (0, "attic")
    assert read(searching, run_id, full=False)[-1]["type"] == "turn_completed"


def test_a_late_reader_gets_it_all_from_any_cursor(searching):
    run_id = run(searching, stream=True).run_id
    items, plain = [*searching.client.stream(run_id, full=True)], [*searching.client.stream(run_id)]
    turn, tool = items[1:3]

    assert [part["part_kind"] for part in turn.parts] == ["thinking", "text", "tool-call"]
    assert [(c["tool_call_id"], json.loads(c["arguments"])) for c in turn.calls] == [("c1", {"where": "attic"})]
    assert (tool.tool_call_id, tool.result["content"]) == ("c1", {"found": True})
    assert ([event["note"] for event in tool.emitted], tool.not_emitted) == (["attic"], 1)
    assert not [text for text in ("Hm.", "attic", "found") if text in repr(plain)]
    for at, item in enumerate(items, 1):
        assert [*searching.client.stream(run_id, item.cursor, full=True)] == items[at:]


def test_a_call_that_never_ran_has_its_result_too(deploy):
    bot = Bot(hello=[[call("email", "denied"), call("refund", "rejected", amount=1)]])
    deployment = deploy(bot.agent(), policy=Rules(external="deny", write="ask"))
    [approval] = (waiting := run(deployment)).approvals
    deployment.client.reject(approval.run_id, approval.signal, "No.")
    items = [item.model_dump() for item in deployment.client.stream(waiting.run_id, full=True)]

    answered = [each for item in items for each in (item, *item.get("calls", ())) if "result" in each]
    assert [(each["tool_call_id"], each["result"]["outcome"]) for each in answered] == [
        *(("denied", "denied"), ("rejected", "denied"))
    ]
    assert (approval.tool_call_id, approval.position) == ("rejected", 1)


@pytest.mark.parametrize("followed", [1, stream.MAX_FOLLOWED])
def test_each_event_of_each_child_comes_once_and_before_its_end(outlast_deploy, monkeypatch, followed):
    monkeypatch.setattr(stream, "MAX_FOLLOWED", followed)
    monkeypatch.setattr(stream, "ITEMS_PER_PAGE", 3)
    bot, harness = Bot(hello=[[ask(), ask()]], work=[ask("clerk", "file")], file=[call("lookup")]), Harness()
    harness.add(bot.agent(), parallel_children=2, **peers("helper", "clerk"))
    harness.add(bot.agent("helper"), **peers("clerk"))
    harness.add(bot.agent("clerk"))
    deployment = outlast_deploy(harness)
    root, items = deployment.client.start("support", "hello", stream=True).run_id, []
    while (page := read(deployment, root, items[-1]["cursor"] if items else "0.0.0.0")) or deployment.step():
        items += page

    tree = [node.run_id for node in deployment.client.tree(root)]
    assert len(tree) == 5
    for id in tree:
        own = [item["sequence"] for item in items if item["run_id"] == id and item["type"] != "start"]
        assert own == [event.sequence for event in deployment.client.events(id)]
    ended = [item["run_id"] for item in items if item["type"] == "run_ended"]
    assert all(ended.index(id) < ended.index(id.rpartition(":")[0]) for id in tree[1:])
    assert "~" not in items[-1]["cursor"]


def test_a_childs_text_is_live(outlast_deploy):
    lead, helper, harness = StreamingShop(ask()), StreamingShop("Working."), Harness()
    harness.add(lead.agent(), **peers("helper"))
    harness.add(helper.agent("helper"))
    deployment = outlast_deploy(harness)
    root = deployment.client.start("support", "hello", stream=True).run_id
    while not lead.requests:
        deployment.step()
    deployment.crash_next("model")
    deployment.drain()

    assert [(i["run_id"], i["text"]) for i in read(deployment, root) if i["type"] == "delta"] == [
        (f"{root}:d1", "Working.")
    ]


def test_a_link_shows_the_full_stream_only_if_it_was_made_so(searching):
    run_id, browser = run(searching).run_id, httpx2.Client(transport=searching.transport)
    plain, full = (searching.client.events_link(run_id, full=each) for each in (False, True))

    assert ["attic" in browser.get(link).text for link in (plain, f"{plain}&full=true", full)] == [False, False, True]
    assert browser.get(f"{plain}.full").status_code == 403


def test_the_command_prints_lines_of_json(searching, monkeypatch):
    printed = commands(searching, monkeypatch)("runs", "stream", run(searching).run_id, "--full")
    assert json.loads(printed.splitlines()[2])["result"]["content"] == {"found": True}
