"""Files that last across steps, and a sandbox to work on them."""

from typing import Annotated

from pydantic import Field

from outlast.engine.workflow import Json
from outlast.loop.feature import Feature
from outlast.loop.limits import Options, Positive, Seconds
from outlast.loop.profile import Switch
from outlast.loop.stored import FORK, NOBODY, PEER, REPLAY, View

MIB = 1024 * 1024


class Workspace(Options):
    max_bytes: Annotated[int, Field(gt=0, le=200 * MIB)] = 64 * MIB  # Lambda's disk holds two copies
    max_files: Annotated[int, Field(gt=0, le=100_000)] = 10_000


class Sandbox(Options):
    timeout: Seconds = 30
    max_memory_bytes: Positive = 256 * MIB


class WorkspaceOptions(Options):
    workspace: Annotated[Workspace | None, Switch] = None
    sandbox: Annotated[Sandbox | None, Switch] = None


class WorkspaceFacts(View):
    workspace: Annotated[Json | None, NOBODY] = None  # its latest snapshot
    touched_workspace: Annotated[bool, NOBODY] = False


class WorkspaceTask(View):
    workspace: Annotated[bool | None, FORK] = None  # it has one although its agent has none


FEATURE = Feature(
    __name__,
    passes_on=FORK | PEER | REPLAY,
    after=["followups", "memory"],  # a run that waits for a follow-up has not ended
    options=WorkspaceOptions,
    facts=WorkspaceFacts,
    task=WorkspaceTask,
    step=[".step:MountWorkspace"],
    flow=[".flow:with_workspace"],
    api=[".routes:WorkspaceApi"],
)
