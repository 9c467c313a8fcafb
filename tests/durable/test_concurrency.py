"""Tasks that run side by side in a function."""

import asyncio
import threading

import anyio
import pytest

from outlast import sleep, step
from tests.durable.conftest import events, job
from tests.durable.world import DAY, with_a_task_group, with_anyio, with_gather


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


def test_a_sync_step_that_loses_a_race_is_recorded(deploy_function):
    lost = threading.Event()

    async def function():
        slow = asyncio.create_task(step("slow", lambda: began.set() or lost.wait(10)))
        await step("quick", lambda: began.wait(10))
        slow.cancel()
        await step("next", lost.set)

    began, deployment = threading.Event(), deploy_function(function)
    assert "slow" in [each.name for each in events(deployment, job(deployment), "step_completed")]
