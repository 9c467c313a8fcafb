"""A turn's text while it is being written, in batches."""

import time
from collections.abc import Callable

from outlast.engine.workflow import Json

BATCH_BYTES, BATCH_SECONDS = 256, 0.05


class LiveText:
    def __init__(self, write: Callable[[Json], None], turn: int, attempt: int) -> None:
        self._write, self._where = write, {"turn": turn, "attempt": attempt}
        self._waiting, self._since = "", 0.0
        write({"type": "start", **self._where})

    def add(self, text: str) -> None:
        if not self._waiting:
            self._since = time.monotonic()
        self._waiting += text
        if (
            len(self._waiting.encode(errors="replace")) >= BATCH_BYTES
            or time.monotonic() - self._since >= BATCH_SECONDS
        ):
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._write({"type": "delta", **self._where, "text": self._waiting})
            self._waiting = ""


def text_of(previews: list[Json]) -> str:
    """Of the last attempt."""
    return "".join(item.get("text", "") for item in previews if item["attempt"] == previews[-1]["attempt"])
