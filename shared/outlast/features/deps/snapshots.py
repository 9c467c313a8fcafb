"""What the deps hold, by path, so that a change can be seen. A library's objects are known only by identity."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sized
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from itertools import islice
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, TypeAlias
from uuid import UUID

Path: TypeAlias = tuple[Any, ...]

MAX_VALUES = 2000  # the shallowest. Of the rest, only a change in a container's length is seen.
_EQUAL_BY_VALUE = (str, bytes, int, float, type(None), date, time, timedelta, Decimal, UUID, Enum, PurePath, frozenset)


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def snapshot(deps: object, own_package: str) -> dict[Path, object]:
    found: dict[Path, object] = {}
    waiting: deque[tuple[Path, Any]] = deque([((), deps)])
    entered: dict[int, object] = {}  # held, so that no id is used again
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, defaultdict) and len(value) <= MAX_VALUES:  # reading it adds a key
            value = {key: each for key, each in value.items() if not isinstance(each, int | float | Sized) or each}
        if isinstance(value, _EQUAL_BY_VALUE):
            found[path] = (type(value), value)
        elif isinstance(value, set):
            found[path] = frozenset(value) if len(value) <= MAX_VALUES else len(value)
        elif id(value) in entered or (parts := _parts(value, own_package, is_root=not path)) is None:
            found[path] = _Identity(value)
        else:
            entered[id(value)] = value
            found[path] = (type(value), len(value) if isinstance(value, dict | list | tuple | deque) and path else 0)
            room = max(0, MAX_VALUES - len(found) - len(waiting))
            waiting += [((*path, name), part) for name, part in islice(parts, room)]
    return found


def differing(one: dict[Path, object], other: dict[Path, object]) -> set[Path]:
    """A path that only one has counts only if neither was cut short, or it is a field."""
    is_cut = max(len(one), len(other)) >= MAX_VALUES
    added = {path for path in one.keys() ^ other.keys() if not is_cut or len(path) == 1}
    return added | {path for path in one.keys() & other.keys() if one[path] != other[path]}


def _parts(value: Any, own_package: str, *, is_root: bool) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    package = type(value).__module__.partition(".")[0]
    is_data = isinstance(value, SimpleNamespace) or (is_root and is_dataclass(value))
    if not (is_data or package == own_package or not _is_a_library(package)):
        return None
    slots = {field.name: getattr(value, field.name, None) for field in fields(value)} if is_dataclass(value) else {}
    public = {name: part for name, part in (slots | getattr(value, "__dict__", {})).items() if name[:1] != "_"}
    return [each for each in public.items() if not isinstance(getattr(type(value), each[0], None), cached_property)]


@cache
def _is_a_library(package: str) -> bool:
    """In a Lambda's bundle, libraries lie beside the user's code."""
    module = sys.modules.get(package)
    is_installed = "site-packages" in (getattr(module, "__file__", None) or "")
    return package in sys.stdlib_module_names or is_installed or hasattr(module, "__version__")
