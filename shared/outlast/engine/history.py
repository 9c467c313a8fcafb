"""Read a run's events."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outlast.engine.codec import CorruptHistory
from outlast.engine.core import Engine
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.sql import SQL
from outlast.engine.workflow import FORMAT_VERSION, Json
from outlast.schema.upgrades import upgrade, upgrade_payload


@dataclass(frozen=True)
class Position:
    """How far a reader has got, and the run's digest at that point."""

    sequence: int = 0
    digest: bytes = b""


def read(engine: Engine, run_id: str, after: int, through: int) -> list[StoredEvent]:
    return _upgraded(_as_stored(engine, run_id, after, through))


def first_sequence(engine: Engine, run_id: str) -> int:
    """Retention takes the early events of a run that never ends."""
    return int(engine.database.all(SQL["first_event"], run_id=run_id)[0]["sequence"] or 1)


def _upgraded(events: Sequence[StoredEvent]) -> list[StoredEvent]:
    return [e if e.version == FORMAT_VERSION else replace(e, data=upgrade(e.data, e.version)) for e in events]


def _as_stored(engine: Engine, run_id: str, after: int, through: int) -> list[StoredEvent]:
    rows = engine.database.all(SQL["read_events"], run_id=run_id, after=after, through=through)
    return [StoredEvent(**row) for row in rows]


def read_verified(engine: Engine, run: Run, position: Position, latest: Sequence[StoredEvent]) -> Sequence[StoredEvent]:
    """The events from `position` to where `run` stands, proved to be all there and unaltered.

    `latest` are the run's last events, if the caller has just written them.
    """
    at_hand = run.sequence - len(latest) == position.sequence
    events = latest if at_hand else _as_stored(engine, run.id, position.sequence, run.sequence)
    digest = position.digest
    for event in events:
        digest = event.chain(digest)
    if digest != run.digest:
        raise broken(engine, run.id, f"an event after number {position.sequence} is missing or was altered")
    return _upgraded(events)


def payload_of(engine: Engine, run_id: str, event: StoredEvent) -> Json:
    payload = engine.codec.decode(run_id, event.payload) if event.payload else {}
    return upgrade_payload(event.type, payload, event.version)


def one(engine: Engine, run_id: str, sequence: int) -> StoredEvent:
    """Raises `Erased` if the run has gone since it was read."""
    for event in read(engine, run_id, sequence - 1, sequence):
        return event
    raise broken(engine, run_id, f"event {sequence} is missing")


def start_of(engine: Engine, run_id: str) -> Json:
    """What its first event says, or nothing if that is gone."""
    return next((event.data for event in read(engine, run_id, 0, 1)), {})


def event_at(engine: Engine, run_id: str, sequence: int) -> tuple[StoredEvent, Json]:
    return (event := one(engine, run_id, sequence)), payload_of(engine, run_id, event)


def result_of(engine: Engine, run: Run) -> Json:
    """Its `output` or its `failure`, if it has either."""
    return event_at(engine, run.id, run.result)[1] if run.result else {}


def broken(engine: Engine, run_id: str, how: str) -> Exception:
    return CorruptHistory(how) if engine.database.one(SQL["find_run"], run_id=run_id) else Erased(run_id)
