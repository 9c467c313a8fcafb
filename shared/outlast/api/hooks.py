"""How a feature joins the routes of plain runs. Its own routes are registered when their module is loaded."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import BaseModel

from outlast.api.bodies import LoopStart, Signal
from outlast.engine.database import Session
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.runs import NewRun
from outlast.engine.waits import Wait
from outlast.engine.workflow import Json
from outlast.loop.feature import load_all, refuse_shared
from outlast.loop.hooks import Hooks, Prepared
from outlast.loop.limits import Limits
from outlast.loop.manifest import Kind
from outlast.wire import Decided


class ApiHooks(Hooks):
    fields: type[BaseModel] | None = None  # that it adds to `POST /v1/runs`; those in its task are copied there
    shown: Mapping[str, Sequence[str]] = {}  # of an event's payload, by the event's type

    def admit(self, session: Session, tenant: str | None, adding: int, starts: int) -> None:
        """May refuse new work, in the transaction that stores it. `adding` is 0 if that has inserted the run."""

    def room(self, tenant: str | None) -> int | None:
        """How many more runs the tenant may have open just now, if that is limited."""

    def fork(self, source: Run, kind: Kind) -> Prepared | None:
        """What a fork gets beyond the fields that it inherits."""

    def retry(self, source: Run, limits: Limits) -> Run | None:
        """Start the retry of a child, if it is one that can have a retry. Asked again, it gives the same run."""

    def resolve(self, name: str, kind: Kind) -> tuple[Json, Prepared] | None:
        """For any new run: changes to what its kind has published, and what it starts with."""

    def check(self, kind: Kind, task: Json) -> None:
        """May refuse any new run."""

    def start(self, body: Any, kind: Kind, new: NewRun) -> NewRun:
        """What to start for `POST /v1/runs`."""
        return new

    def summary(self, run: Run) -> Json:
        return {}

    def details(self, run: Run) -> Json:
        """More fields of a run that is read alone."""
        return {}

    def event(self, run: Run, event: StoredEvent) -> Json:
        return {}

    def approval_type(self, run: Run) -> str | None:
        """Of the waits that this run lists as its `approvals`, if they are not tool calls."""

    def senders(self, run: Run) -> Sequence[str]:
        """The keys or runs that asked for a run whose first event names none."""
        return ()

    def other_signal(self, run: Run, name: str, signal: Signal) -> Wait | Decided | None:
        """No wait has that signal: the one that it stands for, or what has become of the answer."""

    def answer(self, wait: Wait, signal: Signal) -> None:
        """May refuse an answer to a wait."""


@cache
def api_hooks() -> Sequence[ApiHooks]:
    found = [loaded() for loaded in load_all("api") if isinstance(loaded, type)]
    declared = [(type(hooks).__name__, hooks.fields.model_fields) for hooks in found if hooks.fields]
    refuse_shared("field of a start", declared, LoopStart.model_fields)
    return found
