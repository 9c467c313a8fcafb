"""What a step shows while it works: its response in batches, and the events that it emits."""

import time
from collections.abc import Callable

from pydantic_core import to_json

from outlast.engine.workflow import Json
from outlast.logs import log_error

BATCH_BYTES, BATCH_SECONDS = 256, 0.05
MAX_EMITTED, MAX_EMITTED_BYTES = 1000, 256 * 1024  # in one step


class Live:
    def __init__(self, write: Callable[[Json], None], **where: int) -> None:
        self._write, self._where = write, where
        self._part: Json = {}
        self._waiting, self._since = "", 0.0
        self._emitted: list[Json] = []
        self._room, self._dropped = MAX_EMITTED_BYTES, 0

    def start(self) -> None:
        self._write({"type": "start", **self._where})

    def add(self, text: str, **part: object) -> None:
        if not part.items() <= self._part.items():
            self.flush()
            self._part = part
        if not self._waiting:
            self._since = time.monotonic()
        self._waiting += text
        is_full = len(self._waiting.encode(errors="replace")) >= BATCH_BYTES
        if is_full or time.monotonic() - self._since >= BATCH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._write({**self._part, **self._where, "text": self._waiting})
            self._waiting = ""

    def emit(self, dump: Callable[[], Json]) -> None:
        try:
            size = len(to_json(event := dump()))
        except Exception as error:
            log_error("an emitted event is not JSON", error)
            size = MAX_EMITTED_BYTES + 1
        if size > self._room or len(self._emitted) >= MAX_EMITTED:
            self._dropped += 1
            return
        self.flush()
        self._write({"type": "emitted", **self._where, "number": len(self._emitted), "event": event})
        self._emitted.append(event)
        self._room -= size

    @property
    def to_record(self) -> Json:
        """A slow reader misses what was shown live."""
        return {name: each for name, each in (("emitted", self._emitted), ("not_emitted", self._dropped)) if each}


def is_text(item: Json) -> bool:
    """Any other item is only for a reader of the full stream."""
    return item["type"] in ("start", "delta")


def as_plain_text(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != "index"}


def text_of(previews: list[Json]) -> str:
    """Of the last attempt."""
    items = [*filter(is_text, previews)]
    return "".join(item.get("text", "") for item in items if item["attempt"] == items[-1]["attempt"])
