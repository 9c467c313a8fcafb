import json
from codecs import BOM_UTF8

import pytest
from pydantic_ai.models.function import FunctionModel
from typer.testing import CliRunner

from examples import always_on
from outlast import Harness
from outlast.cli import app
from outlast.local.errors import LocalError
from outlast.recall import evaluation, offline
from tests.agents.bot import AGENT, SCOPE, Bot, remember
from tests.agents.test_episodes import facts
from tests.agents.test_workspaces import with_files
from tests.commands import commands
from tests.mesh.team import ask, peers
from tests.scripted import call


@pytest.fixture
def cli(outlast_deploy, monkeypatch):
    harness, bot = Harness(), Bot(go=[[remember("tea\x1b[2J"), call("append")]], episodes=[facts], hello=[ask()])
    harness.add(with_files(bot), memory=True, episodes=True, workspace=True, mesh="desk", **peers("helper"))
    harness.add(bot.agent("helper"))
    harness.schedule("check", "support", every=3600)
    return commands(outlast_deploy(harness), monkeypatch)


def test_an_agent_is_talked_to_paused_listed_and_erased(cli):
    assert cli("agents", "send", AGENT, "first", "--id", "m") == "Sent as m.\n"
    assert cli("agents", "chat", AGENT, input="one\n\ntwo\n") == "re: one\nre: two\n"
    assert cli("agents", "messages", AGENT).endswith("[user-prompt] two\n[text] re: two\n")
    assert cli("agents", "--profile-version", "v1", "--json") == []
    cli("agents", "pause", AGENT, "--reason", "audit")
    assert AGENT in cli("agents", "--status", "paused")
    assert 'pause_reason: "audit"' in cli("agents", "show", AGENT)
    cli("agents", "resume", AGENT)
    assert cli("agents", "list", "--wakes-before", "9999999999999", "--json") == []
    cli("agents", "heartbeat", AGENT, '{"every": 600}')
    assert cli("agents", "list", "--wakes-before", "9999999999999", "--json")[0]["wake_reason"] == "tick"
    assert "entity_states_scrubbed: 1" in cli("erase", "agent", AGENT, input="y\n")
    assert cli("agents", "--json") == []


def test_memory_files_and_schedules_are_read_and_cleared(cli):
    run_id = cli("agents", "send", AGENT, "go", "--wait", "--json")["run_id"]
    assert ("a.txt" in cli("runs", "files", run_id), cli("runs", "files", run_id, "a.txt")) == (True, "x")
    assert cli("agents", "reset", AGENT, "workspace", "--yes", "--json")["workspace"] is None
    assert "re: go" in cli("memory", "episodes", SCOPE)
    assert cli("memory", "consolidate", AGENT, "--json")["output"]["facts"] == 1
    assert cli("memory", "consolidate").startswith("0 of 1 agents")
    assert "tea" in cli("memory", "show", SCOPE)
    assert cli("memory", "forget", SCOPE, "--yes", "--json")["blocks"] == {}
    assert (cli("schedules", "tick", "check"), "check" in cli("schedules")) == ("re: tick\n", True)


def test_a_tree_is_shown_and_a_mesh_is_budgeted_and_paused(cli):
    run_id = cli("agents", "send", AGENT, "hello", "--wait", "--json")["run_id"]
    _, root, child = cli("runs", "tree", run_id).splitlines()
    assert (root.split()[-2], child.startswith("  helper"), child.split()[-2]) == ("20", True, "10")
    cli("meshes", "set-budget", "desk", "month", "--usd", "1.5")
    cli("meshes", "set-budget", "desk", exits=2)
    assert (cli("meshes", "pause", "desk"), cli("meshes", "resume", "desk")) == (
        "Paused 1 agents.\n",
        "Resumed 1 agents.\n",
    )
    assert "1500000" in cli("meshes")
    assert cli("meshes", "remove-budget", "desk", "--json")["budget"] is None


def test_a_run_takes_bounds_and_a_fork_can_lift_read_only(cli):
    assert cli("kinds") == "helper\nsupport\n"
    assert cli("run", "support", "go", "--max-steps", "0", "--json", exits=1)["stop"] == "steps_exhausted"
    assert cli("run", "support", "hi", "--tokens", "1", "--json", exits=1)["stop"] == "budget_exceeded"
    source = cli("run", "support", "hi", "--read-only", "--json")["run_id"]
    kept = cli("runs", "fork", source, "again", "--thread", "mine", "--json")
    lifted = cli("runs", "fork", source, "again", "--no-read-only", "--json")

    limits = [cli("runs", "events", fork["run_id"], "--json")[0]["limits"] for fork in (kept, lifted)]
    assert (kept["thread_id"], [each.get("read_only", False) for each in limits]) == ("mine", [True, False])
    assert cli("runs", "messages", kept["run_id"], "--new") == "[user-prompt] again\n[text] re: again\n"
    assert [len(cli("runs", "--purpose", purpose, "--json")) for purpose in ("agent", "sample")] == [5, 0]


def test_the_always_on_example_lives_through_a_week(outlast_deploy, capsys):
    deployment = outlast_deploy(always_on.harness)
    always_on.live_a_week(deployment)
    said = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert said == ["Noted.", "Noted.", "Your invoice is due today.", "Noted.", "To 12 Mill Lane."]
    assert len(list(deployment.client.runs())) == 4 + 1 + 27  # messages, the follow-up and ticks
    assert deployment._crashes == []


def test_the_recall_eval_shows_what_the_window_forgets():
    rows = json.loads(CliRunner().invoke(app, ["recall", "--json"], catch_exceptions=False).stdout)
    missed = [(row["config"], row["item"]) for row in rows if row["result"] != "recalled"]
    assert (len(rows), missed) == (12, [("window", "distant"), ("window", "among-others")])


def test_an_item_that_fails_affects_no_other():
    def respond(messages, info):
        assert messages[-1].parts[-1].content != "break"
        return offline.MODEL.function(messages, info)

    items = [evaluation.Item(id=id, messages=[id, "What is the cat?"], expect="unknown") for id in ("break", "hi")]
    assert [row.result for row in evaluation.evaluate(items, FunctionModel(respond), 6)] == ["error", "recalled"] * 4


def test_a_fixture_reads_as_it_was_saved_and_a_bad_line_is_named(tmp_path):
    (path := tmp_path / "items.jsonl").write_bytes(
        BOM_UTF8 + b'{"id": "a", "messages": ["a", "b"], "expect": "c"}\r\n\r\n{"id": "b", "messages": ["a", "b"]}'
    )
    with pytest.raises(LocalError, match="Line 3 of the fixture: expect Field required"):
        CliRunner().invoke(app, ["recall", str(path)], catch_exceptions=False)
