"""The failures that a retry of the run may try again: those that the code has not acted on, as by a refund."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

Task: TypeAlias = asyncio.Task[Any]


@dataclass
class _Failure:
    records: list[str]
    known_to: set[Task]  # the task that met it, those above that, and those that they have begun since


class Failures:
    def __init__(self) -> None:
        self._parents: WeakKeyDictionary[Task, Task | None] = WeakKeyDictionary()
        self._failures: list[_Failure] = []

    @property
    def records(self) -> list[str]:
        return [id for failure in self._failures for id in failure.records]

    def note_birth(self, task: Task) -> None:
        self._parents[task] = parent = asyncio.current_task()
        for failure in self._failures:
            failure.known_to |= {task} if parent in failure.known_to else set()

    def note(self, records: list[str]) -> None:
        self._failures.append(_Failure(records, {*self._line()}))

    def note_step(self) -> None:
        """A sibling that merely goes on has not acted on anything."""
        task = asyncio.current_task()
        self._failures = [failure for failure in self._failures if task not in failure.known_to]

    def _line(self) -> Iterator[Task]:
        task = asyncio.current_task()
        while task:
            yield task
            task = self._parents.get(task)
