"""The commands that operate a deployment."""

import json
import socket

import pytest
from typer.testing import CliRunner

from outlast.cli import app
from tests.local.project import error_line

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dev")]


@pytest.fixture
def cli(dev):
    """A command that succeeds, in this process to spare its start-up. With --json, what it printed is parsed."""

    def cli(*arguments):
        variables = {"OUTLAST_URL": dev.url, "OUTLAST_API_KEY": dev.key}
        done = CliRunner().invoke(app, arguments, env=variables, color=True, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in arguments else done.output

    return cli


@pytest.mark.parametrize(
    ("typed", "output"),
    [
        ("what?\na\n", "refunded: broken"),
        ('e\n[\ne\n{"tag": 1}\ne\n{"tag": "edited", "reason": "late"}\n', "refunded: late"),
        ("r\nnot today\n", "not today"),
    ],
    ids=["approve", "edit", "reject"],
)
def test_run_asks_until_it_has_a_valid_decision(dev, tag, typed, output):
    done = dev.outlast("run", "support", f"{tag} refund", "--json", input=typed)
    assert done.returncode == 0, done.stderr
    assert output in json.loads(done.stdout)["output"]
    assert f'Approval needed: refund {{"tag": "{tag}", "reason": "broken"}}' in done.stderr


def test_run_with_nobody_to_ask_leaves_the_run_waiting(dev, tag):
    done = dev.outlast("run", "support", f"{tag} refund", "--json")
    assert done.returncode == 3
    assert dev.client.get(json.loads(done.stdout)["run_id"]).status == "suspended"


def test_run_reports_each_step(cli, tag):
    assert cli("run", "support", f"{tag} work").splitlines()[1:] == ["  work: success", f"worked on {tag}"]


def test_a_run_is_suspended_together_with_an_event_that_wakes_its_follower(dev, tag):
    run = dev.settled(dev.start(tag, "refund"))
    assert "wait_opened" in [event.type for event in dev.client.events(run.run_id)]


def test_runs_are_listed_and_shown(dev, cli, tag):
    id = dev.ended(dev.start(tag, "work")).run_id
    assert cli("runs").splitlines()[1].split()[:4] == [id, "support", "-", "completed"]
    assert cli("runs", "--json")[0]["run_id"] == id
    assert [run["run_id"] for run in cli("runs", "list", "--status=completed", "--limit=1", "--json")] == [id]
    assert cli("runs", "--kind=other", "--json") == []
    assert cli("runs", "show", id) == cli("runs", "show", id, "--json")["output"] + "\n" == f"worked on {tag}\n"
    types = [event["type"] for event in cli("runs", "events", id, "--json")]
    assert "tool_completed" in types
    assert [line.split()[3] for line in cli("runs", "events", id).splitlines()[1:]] == types
    assert f"[tool-return work] worked on {tag}\n" in cli("runs", "messages", id)
    assert cli("runs", "messages", id, "--json") == dev.client.messages(id)


def test_a_run_is_cancelled(dev, cli, tag):
    id = dev.settled(dev.start(tag, "refund")).run_id
    assert cli("runs", "cancel", id, "--json")["status"] == "cancelled"
    assert cli("runs", "cancel", id) == f"Run {id} is cancelled.\n"


@pytest.mark.parametrize(
    ("decision", "options", "output"),
    [
        ("approve", [], "refunded: broken"),
        ("edit", ['--arguments={"tag": "edited", "reason": "late"}'], "refunded: late"),
        ("reject", ["--reason=not today"], "not today"),
    ],
)
def test_approvals_are_listed_and_decided(dev, cli, tag, decision, options, output):
    run = dev.settled(dev.start(tag, "refund"))
    [approval] = cli("approvals", f"--run-id={run.run_id}", "--json")
    assert approval["arguments"] == {"tag": tag, "reason": "broken"}
    assert tag in cli("approvals")
    decided = cli("approvals", decision, run.run_id, *options, "--json")
    assert decided == {"run_id": run.run_id, "signal": approval["signal"], "decision": decision}
    assert output in dev.ended(run).output


def test_a_key_is_made_listed_and_revoked(dev, cli, tag):
    made = cli("keys", "create", "--role=reader", f"--name={tag}", "--json")
    assert dev.outlast("runs", OUTLAST_API_KEY=made["key"]).returncode == 0
    assert tag in cli("keys")
    assert made["id"] in [key["id"] for key in cli("keys", "--json")]
    assert cli("keys", "revoke", made["id"], "--json")["revoked_at"]
    assert "Check OUTLAST_API_KEY" in error_line(dev.outlast("runs", OUTLAST_API_KEY=made["key"]))


def test_a_models_escape_sequences_are_printed_inert(dev, cli, tag):
    done = dev.outlast("run", "support", f"{tag} escapes", input="a\n")
    id = done.stderr.split()[1]
    shown = [cli("runs", command, id) for command in ("show", "events", "messages")]
    for text in (done.stdout, done.stderr, *shown):
        assert "\\u001b[2J\\u009b" in text
        assert text.replace("\n", "").isprintable()
    assert "\x1b[2J\x9b" in cli("runs", "show", id, "--json")["output"]


def test_a_missing_key_says_what_to_set(dev):
    assert "Set OUTLAST_API_KEY" in error_line(dev.outlast("runs", OUTLAST_API_KEY=""))


def test_an_unreachable_url_says_what_to_start(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        line = error_line(project.outlast("runs", OUTLAST_URL=url))
    assert f"Could not reach {url}" in line
    assert "Start `outlast dev`" in line


def test_eval_does_not_report_a_refused_key_as_a_regression(dev):
    assert dev.outlast("eval", "run_1", OUTLAST_API_KEY="").returncode == 2


def test_a_run_is_steered_continued_with_a_file_and_forked(dev, cli, tag, tmp_path):
    waiting = dev.client.wait(dev.client.start("support", f"{tag} refund", thread_id=tag).run_id)
    assert cli("runs", "steer", waiting.run_id, "Be kind.", "--input-id", "1", "--json")["input_id"] == "1"
    dev.client.cancel(waiting.run_id)
    (tmp_path / "photo.png").write_bytes(b"\xff\x00")

    second = cli("run", "support", "See this.", "--thread", tag, "--attach", str(tmp_path / "photo.png"), "--json")
    fork = cli("runs", "fork", second["run_id"], "--turn", "0", "--json")

    assert [run["run_id"] for run in cli("runs", "--thread", tag, "--json")] == [second["run_id"], waiting.run_id]
    *_, steer, prompt = dev.client.messages(fork["run_id"])[-2]["parts"]
    assert (steer["content"], prompt["content"][1]["data"]) == ("Be kind.", "_wA=")


def test_run_stops_at_a_client_tool_which_is_then_answered(dev, cli, tag):
    done = dev.outlast("run", "support", f"{tag} defer", "--json")
    [pending] = json.loads(done.stdout)["deferred"]
    cli("runs", "answer", pending["run_id"], pending["signal"], "by hand")

    assert (done.returncode, dev.client.wait(pending["run_id"]).output) == (3, "by hand")


def test_a_run_is_forked_from_a_turn_and_exported(dev, cli, tag, tmp_path):
    first = cli("run", "support", f"{tag} work", "--thread", tag, "--json")
    fork = cli("runs", "fork", first["run_id"], "--turn", "1", "--json")
    (state := tmp_path / "state.json").write_text(cli("runs", "export", first["run_id"]), encoding="utf-16")

    assert (fork["output"], fork["usage"]["requests"]) == (first["output"], 1)
    assert [run["run_id"] for run in cli("runs", "--thread", tag, "--json")] == [first["run_id"]]
    assert "allow_history" in error_line(dev.outlast("run", "support", "--state", str(state)))


def test_a_tenant_is_capped_billed_limited_and_erased(dev, cli, tag):
    first = cli("run", "support", f"{tag} work", "--tenant", tag, "--json")
    cli("budgets", "set", "month", "--tenant", tag, "--tokens", "1", "--usd", "2.5")
    stopped = dev.client.wait(dev.client.start("support", f"{tag} work", tenant=tag).run_id)

    assert stopped.stop == "budget_exceeded"
    assert "2.500000" in cli("budgets", "--tenant", tag)
    assert cli("usage", "--by", "tenant", "--tenant", tag).splitlines()[1].split()[:2] == [tag, "2"]
    assert cli("usage", "--ledger", "--run-id", first["run_id"]).count(" ok ") == 2
    cli("budgets", "remove", "month", "--tenant", tag)
    assert cli("budgets", "--tenant", tag, "--json") == []

    cli("limits", "set", "--tenant", tag, "--open-runs", "0", "--retention-days", "none")
    assert cli("limits", "--tenant", tag).splitlines()[1].split() == [tag, "0", "-", "-"]
    assert "`open_runs` is 0" in error_line(dev.outlast("run", "support", "hi", "--tenant", tag))

    assert dev.outlast("erase", "tenant", tag, input="n\n").returncode == 1
    assert "runs_deleted: 1" in cli("erase", "run", first["run_id"], "--yes")
    report = cli("erase", "tenant", tag, "--yes", "--json")
    assert cli("erase", "report", report["id"], "--json")["runs_deleted"] == 1
    assert cli("audit", "--tenant", tag).splitlines()[1].split()[3] == "tenant_erased"


def test_a_named_agent_takes_a_message_and_asks_for_approval(dev, cli, tag):
    done = dev.outlast("agents", "chat", f"support/{tag}", input=f"{tag} refund\na\n")
    assert (done.returncode, done.stdout.splitlines()[-1].endswith("refunded: broken")) == (0, True), done.stderr
    assert cli("erase", "agent", f"support/{tag}", "--yes", "--json")["runs_deleted"] == 2
