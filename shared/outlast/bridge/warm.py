"""A transcript's messages, kept parsed between steps so that a step does not pay for the whole of it."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property

from pydantic_ai.messages import ModelMessage

from outlast.bridge.messages import Json, dump, json_size, load


class _Entry:
    """User code may change a message in place, so each list and dict in it is kept beside a shallow copy."""

    def __init__(self, stored: Json, message: ModelMessage) -> None:
        self.stored, self.message = stored, message
        self.containers: list[object] = []
        values: list[object] = [message]
        for value in values:
            inside = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
            if inside is not None:
                self.containers.append(inside)
                values += inside.values() if isinstance(inside, dict) else inside
        self.copies = [*map(copy, self.containers)]

    @cached_property
    def size(self) -> int:
        return json_size(self.stored["parts"])


class WarmMessages:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._by_id: dict[int, _Entry] = {}

    def load(self, stored: Sequence[Json]) -> list[ModelMessage]:
        entries = self._entries[: len(stored)]
        stale = [i for i, e in enumerate(entries) if e.stored is not stored[i] or e.containers != e.copies]
        stale += range(len(entries), len(stored))
        if stale or len(entries) < len(self._entries):
            for index, message in zip(stale, load([stored[index] for index in stale]), strict=True):
                entries[index : index + 1] = [_Entry(stored[index], message)]
            self._entries, self._by_id = entries, {id(entry.message): entry for entry in entries}
        return [entry.message for entry in entries]

    def dump(self, messages: Sequence[ModelMessage]) -> list[Json]:
        return [entry.stored if entry else dump([message])[0] for message, entry in self._intact(messages)]

    def size(self, messages: Sequence[ModelMessage]) -> int:
        """Of a request: their parts and the last one's instructions, as JSON."""
        parts = sum(e.size if e else json_size(dump([message])[0]["parts"]) for message, e in self._intact(messages))
        return parts + json_size(getattr(messages[-1], "instructions", None))

    def _intact(self, messages: Sequence[ModelMessage]) -> list[tuple[ModelMessage, _Entry | None]]:
        entries = map(self._by_id.get, map(id, messages))
        return [(m, e if e and e.containers == e.copies else None) for m, e in zip(messages, entries, strict=True)]
