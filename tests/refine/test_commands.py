import json
from codecs import BOM_UTF8

import pytest

from examples import refine
from outlast import ApiError, Harness
from tests.agents.bot import Bot
from tests.commands import commands
from tests.refine.test_refining import ROLES, Refiner
from tests.scripted import call


@pytest.fixture
def cli(outlast_deploy, monkeypatch):
    models = {"other": Bot(hello=[call("lookup"), "Other."]).agent().model, "oracle": Refiner().agent().model}
    harness = Harness(models=models, refine={"proposer": "oracle", "templates": {role: role for role in ROLES}})
    harness.add(Bot().agent())
    return commands(outlast_deploy(harness), monkeypatch)


@pytest.fixture
def overlay(tmp_path):
    (path := tmp_path / "overlay.json").write_bytes(BOM_UTF8 + '{\r\n"guardrails": "Sé amable."\r\n}\r\n'.encode())
    return str(path)


def test_eval_gates_on_a_divergence_or_with_a_scorer_on_a_lower_score(cli, overlay):
    run_id = cli("run", "support", "hello", "--json")["run_id"]
    assert "0 regressions in 1 runs" in cli("eval", "--kind", "support", "--overlay", overlay)
    printed = cli("eval", run_id, "--model", "other", exits=1)
    assert ("diverges at turn 0 of support, in calls" in printed, "20 tokens" in printed) == (True, True)
    scored = ("eval", "--kind", "support", "--model", "other", "--scorer", "exact_match", "--json", "--target")
    assert [row["result"] for row in cli(*scored, "Other.")] == ["diverged"]
    assert [row["result"] for row in cli(*scored, "re: hello", exits=1)] == ["regression"]
    assert "no run" in cli("eval", run_id, "run_gone", exits=2)


def test_policies_are_set_and_runs_are_sampled_probed_and_refined(cli, overlay):
    assert (
        json.loads(cli("sampling-policy", "set", "support", 'strategies=["best_of_n"]', "max_draws=2"))["max_draws"]
        == 2
    )
    job = cli("sample", "support", "hi", "--draws", "2", "--scorer", "exact_match", "--target", "re: hi", "--json")
    assert cli("probe", source := job["output"]["selected"]["run_id"], overlay) == "re: hi\n"
    assert cli("sampling-policy", "reset", "support", "--json")["policy"]["max_draws"] == 1

    cli("refine-policy", "set", "support", "auto_adopt.max_per_day=unlimited", "approval_timeout=2h")
    assert "auto_adopt.max_per_day" in cli("refine-policy", "history", "support")
    assert cli("refine", "support", source, "--json", input="a\n")["stop"] == "adopted"
    assert cli("profile", "store", "support", overlay) == "Stored as v2.\n"
    assert cli("profile", "diff", "support", "v1", "v2") == 'guardrails\n- "compose 1"\n+ "Sé amable."\n'
    assert (cli("profile", "activate", "support", "v2"), cli("profile", "rollback", "support")) == (
        "Active: v2.\n",
        "Active: v1.\n",
    )
    assert (
        "v1       active" in cli("profile", "list", "support"),
        "amable" in cli("profile", "show", "support", "v2"),
    ) == (True, True)


def test_a_number_that_json_cannot_hold_is_refused_with_its_cause(cli, tmp_path):
    for number in ("NaN", "-Infinity", "1e999"):
        (file := tmp_path / "overlay.json").write_text(f'{{"bounds": {{"max_steps": {number}}}}}')
        assert "Out of range" in cli("profile", "store", "support", str(file), exits=2, stream="stderr")
        with pytest.raises(ApiError, match="max_draws"):
            cli("sampling-policy", "set", "support", f"max_draws={number}")


def test_the_example_fixes_the_agent_once_approved_and_rolls_back(outlast_deploy, capsys):
    refine.play(outlast_deploy(refine.harness).client)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-2] for line in lines if line.endswith("days.")] == ["14", "14", "30", "14"]
    assert "  compose: proposed, and probed live" in lines
