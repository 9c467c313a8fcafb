"""Real worker processes, killed."""

import os
import signal

import psycopg
import pytest

from tests.local.project import until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dev")]


def kill_inside(dev, tag, what):
    dev.project.hold(tag, what)
    run = dev.start(tag, "work")
    os.kill(dev.project.entered(tag, what)["pid"], signal.SIGKILL)
    dev.project.release(tag, what)
    return dev.ended(run)


def test_a_kill_inside_a_model_call_repeats_only_that_call(dev, tag):
    assert kill_inside(dev, tag, "answer").output == f"worked on {tag}"
    assert dev.project.calls(tag) == ["ask", "work", "answer", "answer"]


def test_a_kill_inside_a_tool_repeats_only_that_call_with_the_same_key(dev, tag):
    assert kill_inside(dev, tag, "work").output == f"worked on {tag}"
    assert dev.project.calls(tag) == ["ask", "work", "work", "answer"]
    first, second = dev.project.journal(tag, "work")
    assert first["key"] == second["key"]
    assert first["pid"] != second["pid"]


def test_a_kill_at_an_approval_repeats_nothing(dev, tag):
    run = dev.settled(dev.start(tag, "refund"))
    for worker in dev.process.children():
        worker.kill()
    dev.client.approve(run.run_id, run.approvals[0].signal)
    assert dev.ended(run).output == "refunded: broken"
    assert dev.project.calls(tag) == ["ask", "refund", "answer"]


def test_a_tool_that_outlasts_several_leases_runs_once(dev, tag):
    dev.project.hold(tag, "work")
    run = dev.start(tag, "work")
    dev.project.entered(tag, "work")
    sockets = (dev.project.folder / ".outlast/postgres/postmaster.pid").read_text().splitlines()[4]
    with psycopg.connect(host=sockets, user="postgres", port=5432, autocommit=True) as database:

        def lease():
            query = "SELECT max(lease_until) FROM outlast.tasks WHERE run_id = %s"
            return database.execute(query, [run.run_id]).fetchone()[0]

        first = lease()
        until(lambda: (lease() - first).total_seconds() > 5)
    dev.project.release(tag, "work")
    assert dev.ended(run).status == "completed"
    assert dev.project.calls(tag) == ["ask", "work", "answer"]
