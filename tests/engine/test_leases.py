"""Two workers and one task. The rival acts from inside the first one's activity, so the order is fixed."""

from contextlib import suppress

import pytest

from outlast.engine import runs
from outlast.engine.worker import Outcome
from tests.engine.toy import until


class Lost(Exception):
    pass


def test_a_live_worker_keeps_its_task(toy):
    def work(claim, revoked):
        toy.work(claim.run.id, lambda *_: pytest.fail("the task is held"))
        return [Outcome("done", {"by": "first"})]

    run = toy.start()
    toy.work(run.id, work)

    assert toy.results(run) == [{"by": "first"}]


def test_renewal_keeps_a_task_past_its_lease_period(toy, sql):
    def work(claim, revoked):
        for _ in range(3):
            toy.advance(0.2)
            until(lambda: sql("SELECT lease_until > outlast.now() + interval '0.2 s' FROM outlast.tasks") == [(True,)])
            toy.work(claim.run.id, lambda *_: [Outcome("done", {"by": "rival"})])
        return [Outcome("done", {"by": "first"})]

    run = toy.start()
    toy.work(run.id, work, lease_seconds=0.3)

    assert toy.results(run) == [{"by": "first"}]


@pytest.mark.parametrize("rival_finishes", [False, True])
def test_a_worker_that_lost_its_task_cannot_commit(toy, rival_finishes):
    def rival(claim, revoked):
        if not rival_finishes:
            raise Lost
        return [Outcome("done", {"by": "rival"})]

    def work(claim, revoked):
        toy.advance(31)
        with suppress(Lost):
            toy.work(claim.run.id, rival)
        return [Outcome("done", {"by": "first"})]

    run = toy.start()
    toy.work(run.id, work)

    assert toy.results(run) == ([{"by": "rival", "attempt": 2}] if rival_finishes else [])


def test_an_expired_lease_alone_fences_nobody(toy):
    run = toy.start()
    toy.work(run.id, lambda *_: toy.advance(3600) or [Outcome("done", {})])

    assert toy.results(run) == [{}]


def test_renewal_tells_the_worker_of_a_cancel(toy):
    def work(claim, revoked):
        runs.cancel(toy.engine, claim.run, by="test")
        revoked.result(timeout=30)
        return [Outcome("done", {})]

    run = toy.start()
    toy.work(run.id, work, lease_seconds=0.1)

    assert (toy.results(run), runs.find(toy.engine, run.id).status) == ([], "cancelled")


def test_a_failed_commit_is_retried_without_redoing_the_work(toy, sql):
    done = []

    def work(claim, revoked):
        done.append(sql("ALTER TABLE outlast.events RENAME TO away"))
        return [Outcome("done", {})]

    run = toy.start()
    toy.work(run.id, work, pause=lambda _: sql("ALTER TABLE outlast.away RENAME TO events"))

    assert (toy.results(run), len(done)) == ([{}], 1)


def test_a_run_in_a_newer_format_is_left_alone_and_spends_no_attempt(toy, sql):
    run, undecided = toy.start(), toy.start(decide=False)
    sql("UPDATE outlast.runs SET version = version + 1")
    toy.work(run.id, lambda *_: pytest.fail("too new for this worker"))
    toy.decide(undecided.id)

    assert sql("SELECT name, attempt FROM outlast.tasks ORDER BY name") == [("decide", 0), ("work", 0)]
