from datetime import timedelta

import pytest

from outlast import ApiError, current_call
from tests.agents.bot import AGENT, Bot, fail, tell
from tests.scripted import call, run


def with_files(bot, during=lambda: None, name="support"):
    agent = bot.agent(name)

    @agent.tool_plain(metadata={"uses_workspace": True, "effect": "internal"})
    def append(path: str = "a.txt", text: str = "x") -> str:
        with (file := current_call().workspace / path).open("a") as opened:
            opened.write(text)
        during()
        return fail(None) if text == "fail" else file.read_text()

    @agent.tool_plain
    def peek() -> bool:
        return current_call().workspace is not None

    return agent


def files(deployment):
    run_id = tell(deployment).workspace_run_id
    client = deployment.client
    return {file.path: client.read_file(run_id, file.path) for file in client.files(run_id)} if run_id else {}


def script(code, *outputs):
    return call("run_python", code=code, outputs=list(outputs))


def test_files_last_across_ops_and_crashes_and_only_the_newest_snapshot_is_kept(deploy):
    bot = Bot(go=[call("append"), call("append", text="SECRET")], look=[call("peek")])
    deployment = deploy(with_files(bot), workspace=True)
    deployment.crash_next("tool")
    first = tell(deployment, "go").workspace_run_id
    snapshot = tell(deployment, "look", "go").workspace
    deployment.advance(timedelta(minutes=36))
    assert (files(deployment), snapshot.generation, snapshot.size) == ({"a.txt": b"xSECRETxSECRET"}, 4, 14)
    [(key, blob)] = deployment._cloud.blobs.items()
    assert (key.endswith(snapshot.digest), b"a.txt" in blob, bot.results[2].content) == (True, False, False)
    with pytest.raises(ApiError, match="since been changed"):
        list(deployment.client.files(first))

    deployment._cloud.blobs[key] = blob[:-1] + bytes([blob[-1] ^ 1])
    tell(deployment, "go")
    assert "altered" in bot.result


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"text": "fail"}, "broke"), ({"text": "x" * 10}, "limit is 10"), ({"path": "b.txt"}, "limit is 1.")],
)
def test_a_call_that_fails_or_passes_a_cap_changes_nothing(deploy, change, cause):
    bot = Bot(go=[call("append"), call("append", **change)])
    deployment = deploy(with_files(bot), workspace={"max_bytes": 10, "max_files": 1})
    tell(deployment, "go")
    assert (cause in bot.result, files(deployment)) == (True, {"a.txt": b"x"})


@pytest.mark.parametrize("read_only", [False, True])
def test_a_task_can_ask_for_a_workspace_which_a_read_only_run_never_saves(deploy, read_only):
    bot = Bot(go=[call("append"), call("append", text="y")])
    deployment = deploy(with_files(bot))
    ended = run(deployment, "go", workspace=True, read_only=read_only)
    deployment.advance(60)
    assert (bot.result, len(deployment._cloud.blobs)) == (("y", 0) if read_only else ("xy", 1))
    assert [file.size for file in deployment.client.files(ended.run_id)] == [2] * (not read_only)


@pytest.mark.parametrize(("outages", "saved"), [(2, {"a.txt": b"x"}), (3, {})])
def test_an_outage_reruns_the_call_from_the_same_snapshot_three_times_at_most(deploy, monkeypatch, outages, saved):
    deployment = deploy(with_files(Bot(go=[call("append")])), workspace=True)
    left, put = [None] * outages, deployment._cloud.put
    monkeypatch.setattr(deployment._cloud, "put", lambda *a: fail(left.pop()) if left else put(*a))
    assert (tell(deployment, "go").last_answer, files(deployment), left) == ("re: go", saved, [])


@pytest.mark.parametrize("overtaker", ["reset", "erase"])
def test_nothing_from_an_overtaken_call_outlasts_a_reset_or_an_erase(deploy, overtaker):
    def overtake():
        if bot.heard[1:]:
            client.control(AGENT, "reset_workspace") if overtaker == "reset" else client.erase_agent(AGENT)

    bot = Bot(go=[call("append")])
    deployment = deploy(with_files(bot, overtake), workspace=True)
    client = deployment.client
    tell(deployment, "go")
    client.send(AGENT, "go")
    deployment.advance(timedelta(minutes=36))
    assert deployment._cloud.blobs == {}
    assert overtaker == "erase" or ("reset meanwhile" in bot.result and files(deployment) == {})


def test_the_sandbox_keeps_edits_deletions_and_only_the_new_files_that_are_named(deploy):
    write = "from pathlib import Path\nfor name in 'abc':\n    Path(name).write_text(name)\n"
    change = "from pathlib import Path\nPath('a').write_text('new')\nPath('b').unlink()\nprint('done')\n6 * 7"
    bot = Bot(one=[script(write, "a", "/workspace/b")], two=[script(change)])
    deployment = deploy(bot.agent(), sandbox=True)
    deployment.crash_next("tool")
    tell(deployment, "one")
    assert (files(deployment), "1 new files were dropped" in bot.result) == ({"a": b"a", "b": b"b"}, True)
    tell(deployment, "two")
    assert (files(deployment), bot.result) == ({"a": b"new"}, "done\n42")


def test_a_script_cannot_leave_its_workspace_and_a_runaway_is_a_tool_error(deploy, tmp_path, monkeypatch):
    (outside := tmp_path / "outside").write_text("SECRET")
    monkeypatch.setenv("HIDDEN", "SECRET")
    scripts = [
        f"open({str(outside)!r}).read()",
        f"from pathlib import Path\nPath({'../' * 9 + str(outside)!r}).read_text()",
        "import os\nos.environ['HIDDEN']",
        "import socket",
        "open('a', 'w').write('a')\nwhile True: pass",
        "'x' * 10**9",
        "def f(): f()\nf()",
    ]
    bot = Bot(go=[[*(script(code, "a") for code in scripts), script("1", "../a")]])
    deployment = deploy(bot.agent(), sandbox={"timeout": 0.2, "max_memory_bytes": 16 << 20})
    assert (tell(deployment, "go").last_answer, files(deployment)) == ("re: go", {})
    assert [(result.outcome, "SECRET" in result.content) for result in bot.results] == [("failed", False)] * 8
