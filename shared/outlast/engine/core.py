"""The engine's parts, and the two ways in which a run changes."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from outlast.engine.change import Change, LockedChange
from outlast.engine.codec import INLINE_LIMIT, Codec
from outlast.engine.database import Database, Session
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.sql import SQL
from outlast.engine.waking import Wake, Waker
from outlast.engine.workflow import Hook, Workflow

T = TypeVar("T")


@dataclass(frozen=True)
class Engine:
    """For one invocation at a time, as a Lambda has."""

    database: Database
    codec: Codec
    waker: Waker
    workflows: Mapping[str, Workflow[Any]]
    observe: Callable[[Run, Sequence[StoredEvent]], None] = lambda run, events: None  # told of what has committed

    def now(self) -> datetime:
        time: datetime = self.database.all(SQL["now"])[0]["now"]
        return time

    def change(
        self, run_id: str, edit: Callable[[LockedChange], T], before: Callable[[Session], object] | None = None
    ) -> T:
        """Lock the run, edit it, commit, and only then wake the tasks that the edit caused."""

        def work(session: Session) -> tuple[Change, T, list[Wake]]:
            if before:
                before(session)
            change = LockedChange(session, run_id, self.workflows)
            return change, edit(change), change.save(session)

        change, result, wakes = self.database.transaction(work)
        self._announce(change, wakes)
        return result

    def offer(self, run_id: str, value: object) -> tuple[bytes, list[Hook]]:
        """A payload for a change that may be refused. Its blob is swept away unless the change calls these hooks."""
        sealed, place = self.codec.encode(run_id, value, inline=True), f"{run_id}:o{secrets.token_hex(8)}"
        if len(sealed) <= INLINE_LIMIT:
            return sealed, []
        self.database.all(SQL["offer_blob"], place=place)
        return self.codec.in_blob(place, sealed), [Hook("keep_blob", {"place": place})]

    def commit(self, change: Change) -> None:
        """Save a change to a run that was read earlier, in one round trip. Raises `Refused` if that was too early."""
        self._announce(change, change.save(self.database))

    def _announce(self, change: Change, wakes: list[Wake]) -> None:
        self.waker.wake(wakes)
        self.observe(change.run, change.events)
