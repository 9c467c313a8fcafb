from concurrent.futures import ThreadPoolExecutor

import psycopg

from outlast.engine import runs, waits
from outlast.engine.database import Database
from outlast.engine.migrate import migrate
from outlast.engine.sweeper import sweep
from outlast.engine.worker import Outcome
from tests.engine.toy import until
from tests.loop.shop import Shop
from tests.scripted import call

OURS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def test_the_sweeper_wakes_a_task_whose_message_was_lost_and_backs_off(toy):
    toy.start()
    toy.messages()
    woken_at = []
    for minute in range(1, 62):
        toy.advance(60)
        if sweep(toy.engine).woken:
            woken_at.append(minute)

    assert woken_at == [1, 2, 4, 8, 16, 31, 46, 61]
    assert {message.queue for message in toy.messages()} == {"tool"}


def test_a_timer_that_is_woken_early_arms_itself_again(toy):
    run = toy.start(wait=3600)
    toy.messages()
    toy.advance(3300)
    [early] = toy.messages()
    toy.decide(run.id, "go")
    toy.advance(299)

    assert (early.delay, toy.messages(), sweep(toy.engine).woken) == (0, [], 0)
    toy.advance(1)
    assert [message.delay for message in toy.messages()] == [300]


def test_a_run_that_cannot_be_decided_stalls_alone_and_recovers_after_a_fix(toy):
    stuck, other = toy.start(decide=False), toy.start(decide=False)
    toy.broken = True
    for _ in range(5):
        assert sweep(toy.engine).stalled == 0
        toy.decide(stuck.id)
        toy.advance(10)
    toy.broken = False
    toy.decide(other.id)
    toy.decide(stuck.id)

    assert (sweep(toy.engine).stalled, runs.find(toy.engine, other.id).decided) == (1, 1)
    toy.advance(3600)
    toy.decide(stuck.id)
    assert (sweep(toy.engine).stalled, runs.find(toy.engine, stuck.id).decided) == (0, 1)


def test_a_chained_result_is_kept_and_a_cancel_works_when_deciding_fails(toy):
    run = toy.start()
    toy.broken = True
    toy.work(run.id, lambda *_: [Outcome("done", {})], chain=True)

    assert toy.results(run) == [{}]
    assert runs.cancel(toy.engine, run, by="test").status == "cancelled"


def test_of_an_answer_a_rival_answer_and_a_cancel_exactly_one_closes_a_wait(toy, sql):
    run = toy.start(wait=60)
    wait = waits.find(toy.engine, run.id, "go")
    with ThreadPoolExecutor() as threads, psycopg.connect(toy.url) as blocker:
        blocker.execute("SELECT FROM outlast.runs FOR UPDATE")
        answers = [threads.submit(waits.answer, toy.new_engine(), wait, {}, {"n": n}) for n in (1, 2)]
        until(lambda: sql(f"SELECT count(*) {OURS} AND wait_event_type = 'Lock'") == [(2,)])
        cancel = threads.submit(runs.cancel, toy.new_engine(), run, "test")
        blocker.rollback()

    assert cancel.result().status == "cancelled"
    assert answers[0].result() == answers[1].result()
    events = toy.events(run)
    assert [event.type for event in events].count("wait_answered") == (answers[0].result().closed_as == "wait_answered")
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))


def test_connections_closed_between_invocations_fail_and_repeat_nothing(deploy, sql):
    shop = Shop(call("lookup"), call("refund", amount=1))
    deployment = deploy(shop.agent())
    started, start_time = deployment.client.start("support", "hi"), deployment.now
    while deployment.step():
        sql(f"SELECT pg_terminate_backend(pid, 5000) {OURS}")

    assert (deployment.client.get(started.run_id).status, deployment.now) == ("completed", start_time)
    assert (len(shop.requests), shop.ran) == (3, [("lookup", "A"), ("refund", 1)])


def test_migrations_apply_once_even_from_two_places_at_once(outlast_database):
    databases = [Database(lambda: outlast_database) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        nothing, everything = sorted(threads.map(migrate, databases))

    assert (nothing, everything[0], migrate(databases[0])) == ([], "0001_engine.sql", [])
    for database in databases:
        database.close()


def test_this_release_runs_on_a_schema_with_more_columns(toy, sql):
    for table in ("runs", "events", "tasks", "waits"):
        sql(f"ALTER TABLE outlast.{table} ADD later text")
    run = toy.start()
    toy.work(run.id, lambda *_: [Outcome("done", {})], chain=True)

    assert runs.find(toy.engine, run.id).status == "completed"
