"""The app that real worker processes load. Its journal is a file, which outlives them."""

import asyncio
import json
import os
import random
import signal
from pathlib import Path

from outlast.loop.step import CURRENT_STEP
from tests.faults import agent


def note(entry):
    with Path(os.environ["SOAK_JOURNAL"]).open("ab", buffering=0) as journal:
        journal.write(json.dumps(entry | {"pid": os.getpid()}).encode() + b"\n")


async def inside(what):
    if what in ("model", "tool"):
        await asyncio.sleep(random.uniform(0, 0.04))  # so that kills land in user code too
    if what == "model" and CURRENT_STEP.get().is_shared and random.random() < 0.02:
        os.kill(os.getpid(), signal.SIGKILL)  # the driver's kills seldom land in a batch
    if what == "model" and random.random() < 0.02:
        raise ConnectionError


harness = agent.build(note, inside, can_be_held=True)
