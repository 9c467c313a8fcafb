"""State that `agent.run` keeps in memory, on the deps or in a capability: it lasts, or its loss is told."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.stored import FORK, NOBODY, View


class Carried:
    """`Annotated[T, Carried]` marks a field of the deps whose value lasts for the whole run."""


class DepsKept(View):
    carried: Annotated[Mapping[str, Json], NOBODY] = {}  # the fields that have changed
    changes_seen: Annotated[Sequence[str], NOBODY] = ()  # the other fields that have
    capabilities: Annotated[Mapping[str, Json], NOBODY] = {}


class DepsTask(View):
    carried: Annotated[Mapping[str, Json], FORK] = {}  # by the run that it was forked from


FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    task=DepsTask,
    kept=DepsKept,
    step=[".step:KeepState"],
    flow=[".flow:with_strict_deps"],
    api=[".routes:DepsApi"],
)
