"""Give a call that declares `uses_workspace` a folder with the files, and save what it changed."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolCallPart

from outlast.engine import runs
from outlast.engine.codec import CorruptHistory, owner_of
from outlast.engine.keyring import Erased
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.agents import AgentFacts
from outlast.features.workspace import Workspace, WorkspaceFacts, WorkspaceOptions, WorkspaceTask, sandbox, snapshots
from outlast.loop.context import CURRENT_CALL
from outlast.loop.hooks import BuiltIn, Offered, Recorded, StepHooks
from outlast.loop.step import Step
from outlast.loop.tools import declares, effect_of


class MountWorkspace(StepHooks):
    mounter: "_Mounter | None" = None

    def offer(self, step: Step) -> Offered | None:
        options = step.options(WorkspaceOptions)
        if not (options.workspace or options.sandbox or WorkspaceTask.of(step.task).workspace):
            return None
        self.mounter = _Mounter(step, options.workspace or Workspace())
        tools = [BuiltIn(sandbox.TOOL)] if options.sandbox else []
        return Offered(tools=tools, capabilities=[] if step.is_turn else [self.mounter])

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        data, saved = outcomes[0].data, self.mounter and self.mounter.saved
        if not (saved and data.get("outcome") == "success") and (copy := _copy_of_another_runs(step)):
            return Recorded(facts=WorkspaceFacts(workspace=copy))
        if self.mounter and data.get("calls") and not WorkspaceFacts.of(step.facts).touched_workspace:
            # Before any call runs, since one that crashes records nothing.
            return Recorded(facts=WorkspaceFacts(touched_workspace=True))
        return Recorded(facts=WorkspaceFacts(workspace=saved)) if saved and data.get("outcome") == "success" else None


def _copy_of_another_runs(step: Step) -> Json | None:
    """A retry begins with its source's snapshot, which goes when the source does."""
    snapshot, codec, run_id = WorkspaceFacts.of(step.facts).workspace, step.engine.codec, step.claim.run.id
    with suppress(CorruptHistory, Erased):  # a call that needs it says so
        if snapshot and owner_of(snapshot["place"]) != owner_of(run_id):
            return snapshot | snapshots.save(codec, f"{run_id}:w0", snapshots.load(codec, snapshot))
    return None


@dataclass
class _Mounter(AbstractCapability[Any]):
    step: Step
    caps: Workspace
    saved: Json | None = None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Json,
        handler: Callable[[Json], Awaitable[Any]],
    ) -> Any:
        if not declares(tool_def, "uses_workspace"):
            return await handler(args)
        with tempfile.TemporaryDirectory(prefix="outlast-workspace-") as name:
            resets, before = await asyncio.to_thread(self._mount, folder := Path(name))
            token = CURRENT_CALL.set(replace(CURRENT_CALL.get(), workspace=folder))
            try:
                result = await handler(args)
            finally:
                CURRENT_CALL.reset(token)
            if not (self.step.state.limits.read_only or effect_of(tool_def) == "read_only"):
                await asyncio.to_thread(self._save, folder, resets, before)
        return result

    @property
    def _snapshot(self) -> Json:
        return self.saved or WorkspaceFacts.of(self.step.facts).workspace or {}

    def _resets(self) -> int:
        """How often its agent's workspace has been reset. A snapshot from before the last time is gone."""
        parent = self.step.claim.run.parent
        agent = runs.find(self.step.engine, parent) if parent and AgentFacts.of(self.step.facts).op else None
        return int((agent.state or {}).get("workspace_resets", 0)) if agent else 0

    def _mount(self, folder: Path) -> tuple[int, snapshots.Files]:
        try:
            with self.step.our_own_work(CorruptHistory, Erased):
                live = self._snapshot.get("resets") == (resets := self._resets())
                files = snapshots.load(self.step.engine.codec, self._snapshot) if live else {}
        except (CorruptHistory, Erased):
            raise ToolFailed("Not run: the workspace's snapshot is missing or was altered.") from None
        snapshots.write_to(folder, files)
        return resets, files

    def _save(self, folder: Path, resets: int, before: snapshots.Files) -> None:
        step = self.step
        try:
            files = snapshots.read_from(folder, self.caps)
        except snapshots.CannotKeep as error:
            raise ToolFailed(
                f"The call ran, but its changes were not saved: the workspace would hold {error}."
            ) from None
        if files == before:
            return
        with step.our_own_work():
            saved = snapshots.save(step.engine.codec, f"{step.claim.run.id}:w{resets}", files)
            overtaken = self._resets() != resets
        if overtaken:
            raise ToolFailed("The call ran, but its changes were not saved: the workspace was reset meanwhile.")
        generation = self._snapshot.get("generation", 0) + 1
        self.saved = saved | {"resets": resets, "generation": generation, "labels": sorted(step.labels)}
