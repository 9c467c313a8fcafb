"""A random function gives the same result with crashes and a deploy as without, and no recorded step runs again."""

import asyncio
import os
import random
from collections import Counter
from itertools import count

import pytest

from outlast import current_call, sleep, step
from outlast.engine import checkpoints
from tests.durable.conftest import harness_of
from tests.scripted import Script

SEEDS = int(os.environ.get("SEEDS", "16"))


def draw(dice, names, depth=0):
    """A tree."""
    kinds = ["step", "step", "sleep", "child"] + ["row", "gather", "race", "outer"] * 2 * (depth < 3)
    kind, number = dice.choice(kinds if depth else ["row"]), next(names)
    parts = [draw(dice, names, depth + 1) for _ in range(dice.randint(2, 3))] if kind in kinds[4:] else []
    return kind, number, parts


def children_in(tree):
    kind, number, parts = tree
    return [number] if kind == "child" else [each for part in parts for each in children_in(part)]


class Program:
    def __init__(self, tree, is_changed=False):
        self.tree, self.is_changed = tree, is_changed
        self.agents = {number: Script(f"re: {number}").agent(f"helper-{number}") for number in children_in(tree)}

    def harness(self, ran):
        async def act(number):
            ran.append(current_call().key)
            return number * 7

        async def perform(tree):
            kind, number, parts = tree
            if self.is_changed and number % 3 == 0:
                await step(f"added {number}", act, number)
            if kind == "step":
                return [await step(f"step {number}", act, number + each % 2) for each in range(3)]
            if kind == "sleep":
                return await sleep(f"sleep {number}", number)
            if kind == "child":
                return (await self.agents[number].run("go")).output
            if kind == "gather":
                return await asyncio.gather(*map(perform, parts))
            if kind == "outer":
                return await step(f"outer {number}", lambda: perform(("row", number + 1000, parts)))
            if kind == "race":  # each branch has a day more to go than the one before, so a crash changes no winner
                racers = [asyncio.create_task(late(number, days, part)) for days, part in enumerate(parts)]
                [winner], losers = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
                for loser in losers:
                    loser.cancel()
                return [racers.index(winner), winner.result()]
            order = [*enumerate(parts)][:: -1 if self.is_changed else 1]
            return [result for _, result in sorted([(at, await perform(part)) for at, part in order])]

        async def late(number, days, part):
            result = await perform(part)
            await sleep(f"late {number} {days}", days * 86_400)
            return result

        async def function():
            return await perform(self.tree)

        return harness_of(function, *self.agents.values())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_crashes_and_a_deploy_change_nothing(outlast_deploy, monkeypatch, seed):
    dice, ran, recorded = random.Random(seed), [], {}
    tree = draw(dice, count(1))
    deployment = outlast_deploy(Program(tree).harness([]), chain=seed % 2 == 0)
    client, save, crashes = deployment.client, checkpoints.save, Counter()
    expected = client.wait(client.start("job").run_id).output_or_raise(list)

    def save_or_crash(engine, run, task, events):
        """Once crashed, an attempt records nothing more, as if its process had gone."""
        attempt, luck = (run.id, task.name, task.attempt), dice.random()
        if not crashes[attempt] and (luck > 0.1 or task.attempt > 2):
            run = save(engine, run, task, events)
            if events[0][0] == "step_completed":
                recorded.setdefault(events[0][1]["step"].partition(".")[0], len(ran))
            if luck > 0.2 or task.attempt > 2:
                return run
        if not crashes[attempt]:
            deployment.crash_next("enter")
        crashes[attempt] += 1
        raise checkpoints.Refused

    monkeypatch.setattr(checkpoints, "save", save_or_crash)
    deployment.redeploy(Program(tree).harness(ran))
    run = client.start("job")
    for _ in range(dice.randrange(12)):
        deployment.step() or deployment.advance(31)
    deployment.redeploy(Program(tree, is_changed=True).harness(ran))

    deployment.advance(3000)
    assert client.get(run.run_id).waiting is None
    assert client.wait(run.run_id).output_or_raise(list) == expected
    assert [key for place, key in enumerate(ran) if place >= recorded.get(key, len(ran))] == []
    children = [client.get(node.run_id) for node in client.tree(run.run_id)][1:]
    assert max(Counter(child.output for child in children if child.output).values(), default=1) == 1
