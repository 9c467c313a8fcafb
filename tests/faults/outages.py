"""Which dependencies go down in a seed, when, and for how long."""

import random
from collections import Counter
from datetime import timedelta

# Work takes no time here, so an outage begins at one of a dependency's first so many uses, to land among the steps.
USES = {"provider": 3, "key": 3, "deps": 6, "listing": 6, "Postgres": 60, "S3": 3, "SQS": 8, "KMS": 6, "Scheduler": 1}
LENGTHS = (2, 2, 2, 60, 60, 600, 600, 3600, 3600, 86_400)
OUTAGES = tuple(f"{dependency} down" for dependency in USES)


class Outages:
    def __init__(self, world, seed):
        self._world, self._rng = world, random.Random(f"outage {seed}")
        self._planned, self._uses, self._ends = {}, Counter(), {}
        for dependency in self._rng.sample(list(USES), self._rng.choice((0, 0, 1, 1, 2))):
            self.plan(dependency)

    def plan(self, dependency, use=None):
        self._planned[dependency, use or self._rng.randrange(USES[dependency])] = self._rng.choice(LENGTHS)

    def is_down(self, dependency):
        """Asked at each use."""
        world = self._world
        if seconds := self._planned.get((dependency, self._uses[dependency])):
            self._ends[dependency] = world.now + timedelta(seconds=seconds)
            world.note(f"{dependency} down for {seconds} s")
            world.counts["outages of a day"] += seconds == max(LENGTHS)
        self._uses[dependency] += 1
        if down := self.seconds_left(dependency) > 0:
            world.counts[f"{dependency} down"] += 1
        return down

    def seconds_left(self, *dependencies):
        """Until these are all back, or else all that are down."""
        ends = [end for each, end in self._ends.items() if each in (dependencies or USES)]
        return max([0, *((end - self._world.now).total_seconds() for end in ends)])
