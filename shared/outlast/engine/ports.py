"""What the engine needs from the outside, besides Postgres."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from outlast.engine.workflow import Json, Queue

MAX_DELAY_SECONDS = 900
MAX_BATCH = 10  # SQS fills a larger one only by making messages wait


def checked_batch(size: int) -> int:
    if not (isinstance(size, int) and 1 <= size <= MAX_BATCH):
        raise ValueError(f"`model_batch` must be from 1 to {MAX_BATCH}, not {size!r}.")
    return size


@dataclass(frozen=True)
class Message:
    queue: Queue
    body: str
    delay: int = 0
    tenant: str | None = None  # the queue favours tenants that have few messages in flight


class Queues(Protocol):
    def send(self, messages: Sequence[Message]) -> None:
        """Send all that can be sent, then raise if any could not."""


class Schedules(Protocol):
    def create(self, name: str, at: datetime, message: Message) -> None:
        """Send `message` once, at about `at`. A name that exists is left as it is."""


class Blobs(Protocol):
    def put(self, key: str, data: bytes) -> None:
        """A key is derived from its data, so writing it again changes nothing."""

    def get(self, key: str) -> bytes:
        """Raises `KeyError` if there is no such blob."""

    def delete_all(self, folder: str, but: str | None = None) -> int:
        """Those whose keys begin with `folder/`, except one that ends in `/<but>`. Returns how many went."""


class MasterKey(Protocol):
    """Wraps data keys, each for one owner."""

    id: str

    def wrap(self, owner: str, key: bytes) -> bytes: ...

    def unwrap(self, owner: str, wrapped: bytes) -> bytes: ...

    def rewrap(self, owner: str, wrapped: bytes) -> bytes:
        """From an earlier master key to this one."""


class Bus(Protocol):
    def publish(self, type: str, at: datetime, detail: Json) -> None:
        """Raises unless it was taken."""
