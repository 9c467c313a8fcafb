"""The options of what outlasts a segment: follow-ups, memory, episodes and workspaces."""

from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from outlast.loop.limits import Count, Options, Positive, Seconds

MIB = 1024 * 1024
BlockName = Annotated[str, Field(pattern=r"^[a-z0-9_-]{1,64}$")]


class Followups(Options):
    max_delay: Seconds = Field(7 * 24 * 3600, ge=60)
    max_chain: Count = 10
    allow_actions: bool = False


class Memory(Options):
    keep: Literal["store", "state"] = "store"
    blocks: dict[BlockName, Annotated[int, Field(gt=0, le=100_000)]] = Field(
        {"memory": 2200, "user": 1375}, min_length=1, max_length=16
    )


class Episodes(Options):
    max_episodes: Annotated[int, Field(gt=0, le=10_000)] = 200
    max_text_bytes: Annotated[int, Field(gt=0, le=32_768)] = 1000
    max_pass_episodes: Annotated[int, Field(gt=0, le=200)] = 20
    facts_block: BlockName = "memory"
    trigger: Literal["schedule"] | Positive = "schedule"  # a number is a pass at every nth episode
    model: Annotated[str | SkipJsonSchema[Any], Field(exclude=True)] = None


class Consolidation(Options):
    every: Seconds = Field(3600, ge=60)
    max_passes: Annotated[int, Field(gt=0, le=256)] = 16


class Workspace(Options):
    max_bytes: Annotated[int, Field(gt=0, le=200 * MIB)] = 64 * MIB  # Lambda's disk holds two copies
    max_files: Annotated[int, Field(gt=0, le=100_000)] = 10_000


class Sandbox(Options):
    timeout: Seconds = 30
    max_memory_bytes: Positive = 256 * MIB
