"""What an activity shows of its work before that is recorded. It lasts only as long as the task."""

from collections import deque
from dataclasses import dataclass
from datetime import datetime

from outlast.engine.core import Engine
from outlast.engine.sql import SQL
from outlast.engine.worker import Claim
from outlast.engine.workflow import Json
from outlast.logs import log_error

Place = tuple[int, int, int]  # the run's last event at the claim, the attempt, and the number within it
START: Place = (0, 0, 0)


@dataclass(frozen=True)
class Preview:
    place: Place
    at: datetime
    value: Json


class PreviewWriter:
    def __init__(self, engine: Engine, claim: Claim) -> None:
        self._engine, self._claim = engine, claim
        self._unsent: deque[tuple[Json, bool]] = deque()
        self._sent = 0

    def write(self, value: Json, *, is_detail: bool) -> None:
        """A failure does not fail the work. What was not written goes before the next, so there is no gap."""
        run, task = self._claim.run, self._claim.task
        self._unsent.append((value, is_detail))
        try:
            while self._unsent:
                payload = self._engine.codec.encode(run.id, self._unsent[0][0])
                place = {"since": run.sequence, "attempt": task.attempt, "number": self._sent}
                place["is_detail"] = self._unsent[0][1]
                self._engine.database.all(SQL["add_preview"], run_id=run.id, name=task.name, payload=payload, **place)
                self._unsent.popleft()
                self._sent += 1
        except Exception as error:
            log_error("could not write a preview", error, run_id=run.id)


def read(
    engine: Engine, run_id: str, after: Place, through: int, limit: int | None = None, *, details: bool = False
) -> list[Preview]:
    """Those of tasks that were claimed by event `through`, so none is seen before an event that led to it."""
    wanted = {"after": list(after), "through": through, "limit": limit, "is_detail": details}
    rows = engine.database.all(SQL["read_previews"], run_id=run_id, **wanted)
    return [Preview(tuple(row["place"]), row["at"], engine.codec.decode(run_id, row["payload"])) for row in rows]
