"""Durable code: a function, or a tool's body, that is entered again after each wait and reads back what it has done."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.stored import FORK, NOBODY, OWN, REPEAT, View

CALLBACK = "callback"  # a callback's signal is `callback:<alias>:<event>`


class DurableFacts(View):
    """The function's, and each call's, are told apart by their owner: "" or the call's position."""

    open_steps: Annotated[Mapping[str, Json], OWN, NOBODY] = {}  # the sleeps, callbacks and children not yet taken in
    left: Annotated[Mapping[str, Json], OWN, NOBODY] = {}  # the owners that wait, and how to enter each again
    advanced: Annotated[Sequence[str], OWN, NOBODY] = ()  # those whose entry in flight has recorded something
    early: Annotated[Mapping[str, int], OWN, NOBODY] = {}  # the events of callbacks that came before their wait
    records: Annotated[int, NOBODY] = 0
    goes_on_from: Annotated[str | None, OWN, NOBODY] = None  # a child's: the one that it had in the run that is retried


class DurableTask(View):
    given_deps: Annotated[Json | None, FORK | REPEAT] = None  # a child's, in place of its factory's


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def alias_of(salt: str | None, name: str) -> str:
    """A callback's name is the user's text, so this is stored in its place."""
    return digest(salt, name)[:16]


FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    after=["delivery", "mesh", "refine", "sampling"],  # its flow keeps its own children and waits from theirs
    facts=DurableFacts,
    task=DurableTask,
    event_fields=["waits_for"],
    step=[".step:RunDurableCode"],
    flow=[".flow:with_durable_code"],
    suspended=[".flow:is_suspended"],
    api=[".routes:DurableApi"],
)
