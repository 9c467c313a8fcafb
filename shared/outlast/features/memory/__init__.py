"""What an agent remembers from one conversation to the next."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.limits import Limits, Options
from outlast.loop.profile import Switch
from outlast.loop.stored import FORK, NOBODY, PEER, RERUN, View

BlockName = Annotated[str, Field(pattern=r"^[a-z0-9_-]{1,64}$")]
Blocks: TypeAlias = dict[str, list[Json]]


class Memory(Options):
    keep: Literal["store", "state"] = "store"
    blocks: dict[BlockName, Annotated[int, Field(gt=0, le=100_000)]] = Field(
        {"memory": 2200, "user": 1375}, min_length=1, max_length=16
    )


class MemoryOptions(Options):
    memory: Annotated[Memory | None, Switch] = None
    unattended_memory_writes: bool = False


class MemoryFacts(View):
    memory_edited: Annotated[bool, NOBODY] = False


class MemoryTask(View):
    memory_scope: Annotated[str | None, FORK] = None
    memory: Annotated[Blocks | None, RERUN] = None  # as it was at the segment's start


class MemoryKept(View):
    memory: Annotated[Blocks | None, RERUN] = None  # as it is now, if it is kept as state


def is_stored(options: MemoryOptions) -> bool:
    return bool(options.memory and options.memory.keep == "store")


def may_write_memory(limits: Limits, options: MemoryOptions) -> bool:
    return options.unattended_memory_writes or limits.remembers or not (limits.read_only or limits.unattended)


def scope_of_agent(address: str) -> str:
    return f"agent:{address}"


FEATURE = Feature(
    __name__,
    passes_on=FORK | PEER | RERUN,
    after=["followups"],
    options=MemoryOptions,
    publish=lambda options: {"memory": options.memory},
    facts=MemoryFacts,
    task=MemoryTask,
    kept=MemoryKept,
    step=[".step:OfferMemory"],
    api=[".routes:MemoryApi"],
    erases=[".store:erase"],
)
