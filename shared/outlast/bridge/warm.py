"""A transcript's messages, kept parsed between steps so that a step does not pay for the whole of it.

User code may change any message in place, so each list and dict in one is kept beside a shallow copy. Whatever walks
the whole transcript here is left to Python's built-in loops.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, count, repeat
from operator import is_, is_not
from typing import Any

from pydantic_ai.messages import ModelMessage

from outlast.bridge.messages import Json, dump, json_size, load

_BLOCK = 32  # messages that are compared at once


class _Block:
    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.copies: list[Any] = []
        self.ends: list[int] = []  # of each message's

    def add(self, message: ModelMessage) -> None:
        values: list[object] = [message]
        for value in values:
            inside = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
            if inside is not None:
                self.containers.append(inside)
                self.copies.append(inside.copy())
                values += inside.values() if isinstance(inside, dict) else inside
        self.ends.append(len(self.copies))

    def changed(self) -> Iterator[int]:
        if self.containers != self.copies:
            for index, (start, end) in enumerate(zip([0, *self.ends], self.ends, strict=False)):
                if self.containers[start:end] != self.copies[start:end]:
                    yield index

    def cut(self, length: int) -> None:
        end = [0, *self.ends][length]
        del self.containers[end:], self.copies[end:], self.ends[length:]


class WarmMessages:
    def __init__(self) -> None:
        self._stored: list[Json] = []
        self._messages: list[ModelMessage] = []
        self._blocks: list[_Block] = []
        self._stored_by_id: dict[int, Json] = {}
        self._size_by_id: dict[int, int] = {}
        self._just_found: list[int] | None = None  # by a turn's last look, after which none of the user's code has them

    def load(self, stored: Sequence[Json]) -> list[ModelMessage]:
        changed, self._just_found = self._changed() if self._just_found is None else self._just_found, None
        keep = min(len(stored), len(self._stored), *changed, next(differing(stored, self._stored), len(stored)))
        kept = {id(old): new for old, new in zip(self._stored[keep:], self._messages[keep:], strict=True)}
        for index in changed:
            kept.pop(id(self._stored[index]), None)
        self._cut(keep)
        for each in stored[keep:]:
            self._add(each, kept.pop(id(each)) if id(each) in kept else load([each])[0])
        return [*self._messages]

    def dump(self, messages: Sequence[ModelMessage], *, is_last_look: bool) -> list[Json]:
        found = self._known(messages, self._stored_by_id, changed := self._changed())
        self._just_found = changed if is_last_look else None
        for index in _missing(found):
            found[index] = dump([messages[index]])[0]
        return found

    def size(self, messages: Sequence[ModelMessage]) -> int:
        """Of a request: their parts and the last one's instructions, as JSON."""
        sizes = self._known(messages, self._size_by_id, changed := self._changed())
        unsized = {index: messages[index] for index in _missing(sizes)}
        for index, stored in zip(unsized, self._known([*unsized.values()], self._stored_by_id, changed), strict=True):
            sizes[index] = json_size((stored or dump([messages[index]])[0])["parts"])
            if stored:
                self._size_by_id[id(messages[index])] = sizes[index]
        return int(sum(sizes)) + json_size(getattr(messages[-1], "instructions", None))

    def _known(self, messages: Sequence[ModelMessage], by_id: dict[int, Any], changed: list[int]) -> list[Any]:
        outdated = {id(self._messages[index]): None for index in changed}
        return [*map((by_id | outdated if outdated else by_id).get, map(id, messages))]

    def _changed(self) -> list[int]:
        return [at * _BLOCK + index for at, block in enumerate(self._blocks) for index in block.changed()]

    def _add(self, stored: Json, message: ModelMessage) -> None:
        if len(self._messages) == len(self._blocks) * _BLOCK:
            self._blocks.append(_Block())
        self._blocks[-1].add(message)
        self._stored.append(stored)
        self._messages.append(message)
        self._stored_by_id[id(message)] = stored

    def _cut(self, length: int) -> None:
        for message in self._messages[length:]:
            del self._stored_by_id[id(message)]
            self._size_by_id.pop(id(message), None)
        whole, rest = divmod(length, _BLOCK)
        del self._stored[length:], self._messages[length:], self._blocks[whole + 1 :]
        for block in self._blocks[whole:]:
            block.cut(rest)


def differing(ours: Sequence[object], theirs: Sequence[object]) -> Iterator[int]:
    """The places at which they do not hold the very same object."""
    return compress(count(), map(is_not, ours, theirs))


def _missing(values: list[Any]) -> list[int]:
    return [*compress(count(), map(is_, values, repeat(None)))]
