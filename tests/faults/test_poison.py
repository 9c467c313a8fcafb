"""A task that can never succeed costs its own run, and no other."""

import pytest

from outlast.activities import AgentActivities
from tests.loop.shop import Shop
from tests.scripted import call


@pytest.fixture(params=[False, True], ids=["unchained", "chained"])
def deployment(deploy, request):
    return deploy(Shop(call("lookup")).agent(), options={"chain": request.param})


def start_three(deployment):
    return [deployment.client.start("support", "hello").run_id for _ in range(3)]


def statuses(deployment, run_ids):
    return [deployment.client.get(run_id).status for run_id in run_ids]


def test_an_activity_that_always_raises_fails_only_its_run(deployment, monkeypatch):
    run_ids, perform = start_three(deployment), AgentActivities.perform

    def poisoned(self, claim, *rest):
        if claim.run.id == run_ids[1]:
            raise MemoryError
        return perform(self, claim, *rest)

    monkeypatch.setattr(AgentActivities, "perform", poisoned)
    deployment.drain()
    assert statuses(deployment, run_ids) == ["completed", "running", "completed"]
    assert deployment.client.wait(run_ids[1]).failure.code == "worker_lost"


def test_a_run_that_cannot_be_decided_stalls_alone(deployment, sql):
    run_ids = start_three(deployment)
    sql("""UPDATE outlast.runs SET state = '{"limits": "nonsense"}' WHERE id = %s""", run_ids[1])
    deployment.drain()
    assert statuses(deployment, run_ids) == ["completed", "running", "completed"]

    deployment.advance(3 * 3600)
    assert [run.run_id for run in deployment.client.runs() if run.stalled] == [run_ids[1]]
    assert deployment.client.cancel(run_ids[1]).status == "cancelled"
    assert sql("SELECT * FROM outlast.tasks") == []
