"""The engine's rows, as values."""

import hashlib
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Self

from outlast.engine.database import Row
from outlast.engine.sql import to_json
from outlast.engine.workflow import FORMAT_VERSION, Event, Json
from outlast.schema.upgrades import upgrade

# The workflow queue's tasks: to decide, to end a wait at its deadline, and to take in an event from elsewhere.
DECIDE, TIMER, MAIL = "decide", "timer", "mail"


@dataclass
class _Table:
    @classmethod
    def of(cls, row: Row) -> Self:
        """Other columns are ignored: during a deploy, this release runs on the next one's schema."""
        return cls(**{field.name: row[field.name] for field in fields(cls)})


@dataclass
class Run(_Table):
    id: str
    workflow: str
    kind: str
    purpose: str
    tenant: str | None
    thread_id: str
    thread_position: int | None
    parent: str | None
    number: int
    version: int
    status: str
    stop: str | None
    result: int | None
    state: Json | None
    sequence: int
    decided: int
    digest: bytes
    created_at: datetime
    ended_at: datetime | None
    stalled_at: datetime | None
    request_key: bytes | None
    request_digest: bytes | None
    superseded: bool
    failure: str | None
    traceparent: str | None

    @classmethod
    def of(cls, row: Row) -> Self:
        return super().of(row | {"state": upgrade(row["state"], row["version"])})

    @property
    def trace_id(self) -> str:
        """Its caller's, or else derived from the id, so every worker agrees on it with nothing stored or sent."""
        return self.traceparent[3:35] if self.traceparent else hashlib.sha256(self.id.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class StoredEvent(Event):
    at: datetime
    payload: bytes | None
    version: int = FORMAT_VERSION

    def chain(self, digest: bytes) -> bytes:
        """The run's digest once this event follows `digest`."""
        header = to_json([self.sequence, self.type, self.data]).encode()
        return hashlib.sha256(digest + header + (self.payload or b"")).digest()


@dataclass
class Task(_Table):
    """An activity that a worker has claimed."""

    run_id: str
    name: str
    type: str
    input: Json
    max_attempts: int
    attempt: int
    holder: str

    @property
    def spared(self) -> int:
        """Of the attempts before this one, those that were lost in a batch, and may have been a neighbour's fault."""
        return int(self.attempt > 1 and "shared" in self.input)

    @property
    def is_last_attempt(self) -> bool:
        return self.attempt - self.spared >= self.max_attempts - ("shared" in self.input)
