"""Steps and sleeps in a function."""

import asyncio
import sys
import threading
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

import anyio
import pytest
from pydantic import BaseModel, Field, create_model

from outlast import ApiError, Harness, RetryLater, StepFailed, current_call, sleep, step
from tests.durable.conftest import events, harness_of, job

DAY = 24 * 3600
CHAINED = pytest.mark.parametrize("chain", [False, True])


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Puppy(Dog):
    pass


@dataclass
class Order:
    id: str
    placed: datetime


class Invoice(BaseModel):
    due: int = Field(0, serialization_alias="amountDue")


class World:
    def __init__(self):
        self.did, self.keys = [], []

    def do(self, what):
        self.did.append(what)
        self.keys.append(current_call().key)
        return what


@pytest.fixture
def world():
    return World()


@CHAINED
def test_a_function_sleeps_with_no_worker_and_repeats_no_step(deploy_function, world, sql, chain):
    async def function(order: Order) -> Cat | Dog:
        await step("charge", world.do, order.id)
        await sleep("cool off", timedelta(days=1))
        await step("charge", world.do, order.id)
        return Dog(name=str(order.placed.year))

    deployment = deploy_function(function, chain=chain)
    run = deployment.client.start("job", Order("A-1", datetime(2020, 1, 1)))
    deployment.advance(DAY - 1)
    assert (deployment.client.get(run.run_id).status, world.did) == ("running", ["A-1"])
    assert sql("SELECT queue FROM outlast.tasks") == [("workflow",)]
    deployment.advance(1)

    run = deployment.client.get(run.run_id)
    assert (run.is_function, run.output_or_raise(Cat | Dog)) == (True, Dog(name="2020"))
    assert (world.did, len({*world.keys})) == (["A-1", "A-1"], 2)
    assert [each.name for each in events(deployment, run, "step_completed")] == ["charge", "cool off", "charge"]
    assert sql("SELECT type FROM outlast.events WHERE data::text ~ 'charge|cool|A-1'") == []


def test_a_lost_worker_costs_no_recorded_step_however_often_it_gets_further(deploy_function, world, monkeypatch):
    monkeypatch.setattr("outlast.features.durable.entry.SLICE_SECONDS", 0)

    async def function():
        return [await step("do", world.do, number) for number in range(9)]

    deployment = deploy_function(function)
    for _ in range(9):
        deployment.crash_next("enter")

    assert job(deployment).output == world.did == [*range(9)]


def test_a_function_that_is_always_lost_at_one_place_fails(deploy_function):
    async def function():
        await step("once", lambda: 1)

    deployment = deploy_function(function)
    for _ in range(8):
        deployment.crash_next("enter")

    assert job(deployment).failure.code == "worker_lost"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Cat | Dog, Dog(name="Rex")),
        (Cat | None, None),
        (Order, Order("A", datetime(2020, 1, 1))),
        (Invoice, Invoice(due=5)),
        (tuple[int, bytes], (1, b"\xff")),
        (float, float("inf")),
        (None, uuid.uuid4()),
        (None, {"a": [1, "2020-01-01"]}),
    ],
)
def test_a_result_comes_back_as_it_was(deploy_function, annotation, value):
    seen = []

    def make():
        return value

    make.__annotations__ = {"return": annotation} if annotation else {}

    async def function():
        seen.append(await step("make", make))
        await sleep("nap", 1)

    job(deploy_function(function)).raise_for_status()
    assert seen == [value, value]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(Dog, Puppy(name="x")), (list[Cat | Dog], [Dog(name="x")]), (None, (1, 2)), (None, object()), (str, "x" * 200)],
)
def test_a_result_that_would_change_fails_its_step_and_says_that_it_ran(deploy_function, world, annotation, value):
    def make():
        world.do("made")
        return value

    make.__annotations__ = {"return": annotation} if annotation else {}

    async def function():
        await step("make", make, retries=2)

    assert "It ran, but" in job(deploy_function(function, settings={"max_result_bytes": 100})).failure.message
    assert world.did == ["made"]


@pytest.mark.parametrize("error", [KeyError("gone"), asyncio.CancelledError(), SystemExit(3)])
def test_a_failure_is_read_back_too(deploy_function, world, error):
    async def breaks():
        world.do("tried")
        raise error

    async def function():
        try:
            await step("breaks", breaks)
        except StepFailed as failed:
            await sleep("nap", 1)
            return failed.type

    assert (job(deploy_function(function)).output, world.did) == (type(error).__name__, ["tried"])


def test_a_step_is_tried_again_on_a_timer_under_one_key(deploy_function, world):
    def flaky():
        world.do("tried")
        if len(world.did) < 4:
            raise RetryLater(after=600) if len(world.did) == 3 else ConnectionError("down")
        return "through"

    async def function():
        return await step("flaky", flaky, retries=2)

    deployment = deploy_function(function)
    run = deployment.client.start("job")
    deployment.advance(300)
    waiting = deployment.client.get(run.run_id).waiting
    assert (waiting.reason, "600 s" in waiting.cause, len(world.did)) == ("retry", True, 3)

    assert (deployment.client.wait(run.run_id).output, len({*world.keys})) == ("through", 1)


def test_a_step_that_passes_its_timeout_fails(deploy_function):
    async def function():
        await step("hang", asyncio.Event().wait)

    assert "outcome is unknown" in job(deploy_function(function, settings={"tool_timeout": 0.05})).failure.message


async def with_gather(branches):
    return await asyncio.gather(*(branch() for branch in branches), return_exceptions=True)


async def with_a_task_group(branches):
    async with asyncio.TaskGroup() as group:
        for branch in branches:
            group.create_task(branch())


async def with_anyio(branches):
    async with anyio.create_task_group() as group:
        for branch in branches:
            group.start_soon(branch)


@pytest.mark.parametrize("together", [with_gather, with_a_task_group, with_anyio])
def test_all_branches_start_before_the_function_leaves(deploy_function, world, together):
    def branch(number):
        async def run():
            await asyncio.sleep(number / 200)  # plain I/O
            await step("before", world.do, number)
            await sleep("nap", DAY)

        return run

    async def function():
        await together([*map(branch, range(5))])

    deployment = deploy_function(function)
    run = deployment.client.start("job")
    deployment.drain()
    assert (sorted(world.did), len(events(deployment, run, "entry_ended"))) == ([*range(5)], 1)
    deployment.advance(DAY)
    assert deployment.client.get(run.run_id).status == "completed"


def test_a_semaphore_bounds_what_is_open(deploy_function):
    async def function(count: int):
        room = asyncio.Semaphore(2)

        async def branch():
            async with room:
                await sleep("nap", 100)

        await asyncio.gather(*(branch() for _ in range(count)))

    run = job(deploy_function(function), 5)
    assert (run.ended_at - run.created_at).total_seconds() == 300


def test_results_come_back_in_the_order_in_which_they_were_first_seen(deploy_function):
    seen = []

    async def function():
        tickets = []

        async def branch(number):
            await step("wait", asyncio.sleep, (2 - number) / 30)
            tickets.append(number)

        await asyncio.gather(*map(branch, range(3)))
        seen.append(tickets)
        await sleep("nap", 1)

    job(deploy_function(function))
    assert seen[0] == seen[1]


def test_the_loser_of_a_race_does_not_begin_again(deploy_function, world, sql):
    async def slow():
        world.do("slow")
        await asyncio.Event().wait()

    async def function():
        racers = [step("slow", slow), step("quick", world.do, "quick"), sleep("deadline", DAY)]
        done, losers = await asyncio.wait([*map(asyncio.create_task, racers)], return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        await sleep("nap", 60)
        return [each.result() for each in done]

    deployment = deploy_function(function)
    run = deployment.client.start("job")
    deployment.drain()
    assert len(sql("SELECT name FROM outlast.tasks")) == 1

    assert (deployment.client.wait(run.run_id).output, sorted(world.did)) == (["quick"], ["quick", "slow"])


def test_clean_up_runs_at_each_leaving_but_its_step_only_at_the_end(deploy_function, world):
    left = []

    async def function():
        try:
            for _ in range(2):
                with pytest.raises(asyncio.CancelledError) if not left else anyio.CancelScope():
                    await sleep("nap", 1)
        finally:
            left.append(True)
            await step("tidy", world.do, "tidy")

    assert (job(deploy_function(function)).status, len(left), world.did) == ("completed", 3, ["tidy"])


def test_a_finished_step_is_skipped_whole(deploy_function, world):
    entered = []

    async def batch(number):
        entered.append(number)
        await step("inner", world.do, number)
        await sleep("nap", 1)

    async def function():
        for number in range(2):
            await step("batch", batch, number)

    job(deploy_function(function)).raise_for_status()
    assert (entered, world.did) == ([0, 0, 1, 1], [0, 1])


def test_a_step_in_flight_finishes_when_its_neighbour_fails_the_function(deploy_function, world):
    failed = threading.Event()

    async def function():
        try:
            await asyncio.gather(step("slow", lambda: failed.wait(10)), step("breaks", lambda: 1 / 0))
        finally:
            failed.set()

    deployment = deploy_function(function)
    run = job(deployment)
    assert "ZeroDivisionError" in run.failure.message
    assert [each.name for each in events(deployment, run, "step_completed")] == ["breaks", "slow"]


def test_other_arguments_under_a_recorded_name_hold_the_run_until_a_rollback(deploy_function, world):
    def charging(amount):
        async def function():
            await step("charge", world.do, amount)
            await sleep("nap", 60)

        return function

    deployment = deploy_function(charging(5))
    run = deployment.client.start("job")
    deployment.drain()
    deployment.redeploy(harness_of(charging(6)))
    deployment.advance(2 * 3600 + 100)
    held = deployment.client.get(run.run_id)
    assert (held.stalled, held.waiting.reason, "'charge'" in held.waiting.cause) == (True, "code", True)
    deployment.redeploy(harness_of(charging(5)))

    run = deployment.client.wait(run.run_id)
    assert (run.status, run.stalled, world.did) == ("completed", False, [5])


def test_arguments_are_the_same_whatever_their_order_or_identity(deploy_function, world):
    entries = []

    async def function():
        entries.append(items := [8, 0][:: 1 if entries else -1])
        await step("do", lambda *_: world.do("did"), set(items), dict.fromkeys(items), threading.Lock())
        await sleep("nap", 1)

    assert (job(deploy_function(function)).status, world.did) == ("completed", ["did"])


@CHAINED
def test_after_a_cancel_no_step_starts_and_the_one_in_flight_is_recorded(deploy_function, world, chain):
    async def function():
        await step("cancel", lambda: deployment.client.cancel(run.run_id).status)
        await step("refund", world.do, "refund")

    deployment = deploy_function(function, chain=chain)
    run = deployment.client.start("job")
    deployment.drain()

    assert (world.did, [each.late for each in events(deployment, run, "step_completed")]) == ([], [True])


def test_no_step_starts_after_a_cancel_between_steps(deploy_function, world):
    async def function():
        deployment.client.cancel(run.run_id)
        await step("refund", world.do, "refund")

    deployment = deploy_function(function)
    run = deployment.client.start("job")
    deployment.drain()
    assert (deployment.client.get(run.run_id).status, world.did) == ("cancelled", [])


@pytest.mark.parametrize("compensates", [False, True])
def test_a_retry_tries_the_failed_step_again_unless_the_function_has_acted_on_it(deploy_function, world, compensates):
    def ship():
        if world.do("ship") and world.did.count("ship") == 1:
            raise ConnectionError("down")

    async def deliver():
        await step("label", world.do, "label")
        await step("ship", ship)

    async def function():
        await step("charge", world.do, "charge")
        try:
            await step("deliver", deliver)
        except StepFailed:
            if compensates:
                await step("refund", world.do, "refund")
            raise

    deployment = deploy_function(function)
    retried = deployment.client.wait(deployment.client.retry(job(deployment).run_id).run_id)

    last = ("failed", "refund") if compensates else ("completed", "ship")
    assert (retried.status, world.did) == (last[0], ["charge", "label", "ship", last[1]])
    assert len({*world.keys}) == len({*world.did})


@pytest.mark.parametrize("together", [with_a_task_group, lambda branches: asyncio.gather(*(b() for b in branches))])
def test_a_sibling_that_goes_on_does_not_make_a_failure_stand(deploy_function, world, together):
    async def pay(number):
        if world.do(number) == 1 and world.did.count(1) == 1:
            raise ConnectionError

    async def function():
        room = asyncio.Semaphore(2)

        async def branch(number):
            async with room:
                await step("pay", pay, number)

        await together([partial(branch, number) for number in range(5)])

    deployment = deploy_function(function)
    retried = deployment.client.wait(deployment.client.retry(job(deployment).run_id).run_id)
    assert (retried.status, sorted(world.did)) == ("completed", [0, 1, 1, 2, 3, 4])


def test_a_sync_step_that_loses_a_race_is_recorded(deploy_function):
    lost = threading.Event()

    async def function():
        slow = asyncio.create_task(step("slow", lambda: began.set() or lost.wait(10)))
        await step("quick", lambda: began.wait(10))
        slow.cancel()
        await step("next", lost.set)

    began, deployment = threading.Event(), deploy_function(function)
    assert "slow" in [each.name for each in events(deployment, job(deployment), "step_completed")]


def test_a_result_that_no_longer_fits_its_type_holds_the_run(deploy_function, world):
    def returning(kind):
        def charge() -> kind:
            return Cat(name="x")

        async def function():
            try:
                await step("charge", charge)
            except Exception:
                await step("refund", world.do, "refund")
            await sleep("nap", 60)

        return function

    deployment = deploy_function(returning(Cat))
    run = deployment.client.start("job")
    deployment.drain()
    deployment.redeploy(harness_of(returning(Order)))
    deployment.advance(100)
    assert "does not fit its type" in deployment.client.get(run.run_id).waiting.cause
    deployment.redeploy(harness_of(returning(Cat)))
    assert (deployment.client.wait(run.run_id).status, world.did) == ("completed", [])


@pytest.mark.parametrize(
    ("later", "is_held"), [(Dog(name="x"), True), (create_model("Cat", name=str, age=(int, 0))(name="x"), False)]
)
def test_an_argument_is_known_by_its_class_and_the_fields_that_it_sets(deploy_function, later, is_held):
    def feeding(pet):
        async def function():
            await step("feed", bool, pet)
            await sleep("nap", 60)

        return function

    deployment = deploy_function(feeding(Cat(name="x")))
    run = deployment.client.start("job")
    deployment.drain()
    deployment.redeploy(harness_of(feeding(later)))
    deployment.advance(100)
    assert deployment.client.get(run.run_id).stalled is is_held


def test_an_output_that_would_be_read_as_another_class_fails_the_run(deploy_function):
    async def function() -> list[Cat | Dog]:
        return [Dog(name="x")]

    assert "annotate the exact type" in job(deploy_function(function)).failure.message


def test_deps_that_are_down_are_waited_for(deploy_function):
    tries = []

    def connect(info):
        tries.append(info)
        if len(tries) < 9:
            raise ConnectionError("down")
        return info.context["user"]

    async def function(greeting: str = "hello", deps=None):
        return f"{greeting} {deps}"

    assert job(deploy_function(function, deps=connect), context={"user": "ann"}).output == "hello ann"


@pytest.mark.parametrize(("limit", "says"), [("entry.MAX_RECORDS", "endless loop"), ("steps.MAX_OPEN", "Semaphore")])
def test_past_a_limit_the_function_is_told_the_fix(deploy_function, monkeypatch, limit, says):
    monkeypatch.setattr(f"outlast.features.durable.{limit}", 3)

    async def function():
        await asyncio.gather(*(sleep("nap", 1) for _ in range(4)))

    assert says in job(deploy_function(function)).failure.message


def test_a_function_is_scheduled_and_takes_a_named_agents_messages(outlast_deploy, world):
    async def function(text: str):
        await sleep("nap", 5)
        return await step("do", world.do, text)

    harness = harness_of(function)
    harness.schedule("nightly", "job", every=3600, prompt="tick")
    deployment = outlast_deploy(harness)
    deployment.client.send("job/ann", "one")
    deployment.drain()
    deployment.client.send("job/ann", "two", urgency="steer", id="2")
    deployment.advance(3700)

    assert (world.did, deployment.client.agent("job/ann").last_answer) == (["one", "two", "tick"], "two")


def test_a_named_agents_function_that_is_paused_midway_does_not_begin_again(outlast_deploy, world):
    async def function(text: str):
        await step("charge", world.do, text)
        await sleep("nap", 60)

    deployment = outlast_deploy(harness_of(function, mesh="desk"))
    deployment.client.send("job/ann", "one")
    deployment.drain()
    deployment.client.pause_mesh("desk")
    deployment.drain()
    deployment.client.resume_mesh("desk")
    deployment.advance(100)
    retried = deployment.client.wait(deployment.client.retry(next(deployment.client.runs()).run_id).run_id)

    assert (retried.status, world.did) == ("completed", ["one"])


def test_what_a_function_cannot_do_is_refused(deploy_function):
    async def function(order: Order):
        await sleep("nap", DAY)

    client = deploy_function(function).client
    order = {"id": "A", "placed": "2020-01-01T00:00:00"}
    run_id = client.start("job", order).run_id
    for code, says, request in [
        ("invalid_request", "body.input.id", lambda: client.start("job", order | {"id": 1})),
        ("invalid_request", "body.input", lambda: client.start("job")),
        ("not_allowed", "`history`", lambda: client.start("job", order, history=[{}])),
        ("not_allowed", "`draws`", lambda: client.start("job", order, draws=2)),
        ("not_an_agent_run", "function", lambda: client.steer(run_id, "hurry")),
        ("not_an_agent_run", "function", lambda: client.fork(run_id, "again")),
    ]:
        with pytest.raises(ApiError, match=says) as refused:
            request()
        assert refused.value.code == code
    assert client.wait(client.start("job", order | {"placed": "never"}).run_id).failure.code == "invalid_input"


async def two_inputs(one, two): ...


async def no_deps(one): ...


@pytest.mark.parametrize(
    ("function", "options", "says"),
    [
        (sys.exit, {}, "async def"),
        (two_inputs, {}, "one input"),
        (no_deps, {"deps": dict}, "named `deps`"),
        (no_deps, {"memory": True}, "no `memory`"),
    ],
)
def test_a_function_that_cannot_be_a_kind_is_refused(function, options, says):
    with pytest.raises(TypeError, match=says):
        Harness().workflow(**options)(function)


def test_with_no_deployment_it_is_plain_asyncio(world):
    @Harness().workflow
    async def function():
        await sleep("nap", 0)
        with pytest.raises(StepFailed, match="It ran, but"):
            await step("tuple", lambda: (1, 2))
        return [await step("do", world.do, number) for number in range(2)]

    assert (asyncio.run(function()), len({*world.keys})) == ([0, 1], 2)
