"""SQS, Scheduler, S3, KMS and an event bus in memory, on the test clock."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from outlast.aws.events import SOURCE
from outlast.deployment import assemble
from outlast.engine.core import Engine
from outlast.engine.database import Database
from outlast.engine.ports import Message
from outlast.engine.sealing import LocalMasterKey
from outlast.engine.workflow import Json
from outlast.loop.audience import Audience


class MemoryCloud:
    def __init__(self, now: Callable[[], datetime]) -> None:
        self._now = now
        self.audience = Audience()
        self.bus_events: list[Json] = []
        self._order = itertools.count()
        self._waiting: list[tuple[datetime, int, Message]] = []
        self._schedules: set[str] = set()
        self.blobs: dict[str, bytes] = {}
        self.master = LocalMasterKey(bytes(32))  # no secret: it guards only a test's data

    def send(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.hold(message, self._now() + timedelta(seconds=message.delay))

    def create(self, name: str, at: datetime, message: Message) -> None:
        if name not in self._schedules:
            self._schedules.add(name)
            self.hold(message, at)

    def put(self, key: str, data: bytes) -> None:
        self.blobs[key] = data

    def get(self, key: str) -> bytes:
        return self.blobs[key]

    def delete_all(self, folder: str, but: str | None = None) -> int:
        keys = [key for key in self.blobs if key.startswith(f"{folder}/") and key != f"{folder}/{but}"]
        for key in keys:
            del self.blobs[key]
        return len(keys)

    def publish(self, type: str, at: datetime, detail: Json) -> None:
        self.bus_events.append({"source": SOURCE, "detail-type": type, "time": at.isoformat(), "detail": detail})

    def engine(self, database: Database) -> Engine:
        return assemble(database, self, self, self, self.master, self.audience)

    def hold(self, message: Message, until: datetime) -> None:
        heapq.heappush(self._waiting, (until, next(self._order), message))

    @property
    def next_due(self) -> datetime | None:
        return self._waiting[0][0] if self._waiting else None

    def batch_of(self, first: Message, size: int) -> list[Message]:
        """With others that are due, if it is of the queue that has batches."""
        if first.queue != "model" or size == 1:
            return [first]
        more = sorted(each for each in self._waiting if each[2].queue == "model" and each[0] <= self._now())[: size - 1]
        for each in more:
            self._waiting.remove(each)
        heapq.heapify(self._waiting)
        return [first, *(message for *_, message in more)]

    def receive(self) -> Message | None:
        due = self.next_due
        return heapq.heappop(self._waiting)[2] if due and due <= self._now() else None
