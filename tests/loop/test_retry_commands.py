from tests.commands import commands
from tests.loop.test_retries import bad_key
from tests.scripted import Script, run


def test_runs_are_retried_from_the_command_line(deploy, monkeypatch):
    down = bad_key()
    deployment = deploy(Script(down).agent())
    cli, [first, *_] = commands(deployment, monkeypatch), [run(deployment).run_id for _ in range(3)]
    down.error = None

    assert "ModelHTTPError" in cli("runs", "events", first).partition("Traceback")[2]
    assert cli("runs", "retry", first) == "back\n"
    assert cli("runs", "retry", "--failure", "model_error", "--since", "2h", "--dry-run") == "Runs that match: 2.\n"
    started = cli("runs", "retry", "--kind", "support", "--json")
    deployment.drain()
    assert "retried: 2." in cli("runs", "retries", started["id"])
    for mistake in ((), (first, "--kind", "support"), ("--since", "yesterday")):
        cli("runs", "retry", *mistake, exits=2)
