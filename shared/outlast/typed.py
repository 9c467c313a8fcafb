"""Values that come back from JSON as the class that they were."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import ConfigDict, TypeAdapter
from pydantic_core import from_json, to_json, to_jsonable_python

_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")
_NEED_NO_ANNOTATION = {kind.__name__: kind for kind in (bytes, date, datetime, timedelta, Decimal, UUID)}


def jsonable(value: object, **options: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", **options)


@lru_cache(1024)
def adapter(annotation: Any) -> TypeAdapter[tuple[Any]]:
    """Of a tuple of one, since a model would refuse the config."""
    return TypeAdapter(tuple[annotation], config=_CONFIG)


def dump(value: object, annotation: Any) -> dict[str, Any]:
    """Raises `ValueError` unless `load` would give an equal value."""
    name = type(value).__name__
    writer = adapter(_member(annotation, name))
    [plain] = from_json(writer.dump_json((value,), by_alias=False, round_trip=True, warnings=False))
    if load(stored := {"type": name, "value": plain}, annotation) != value:
        raise ValueError(f"the {name} would come back from JSON as something else")
    return stored


def load(stored: dict[str, Any], annotation: Any) -> Any:
    reader = adapter(_member(annotation, stored["type"]))
    return reader.validate_json(to_json([stored["value"]]), by_alias=False, by_name=True)[0]


def stored_output(value: object, declared: Iterable[Any]) -> dict[str, Any]:
    """The `output` as callers read it, and beside it what that leaves out."""
    classes = [kind for each in declared for kind in map(_class_of, _members(each)) if isinstance(kind, type)]
    others = [kind.__name__ for kind in classes if kind.__module__ not in ("builtins", "typing")]
    others = [name for name in others if name not in (kind.__name__ for kind in type(value).__mro__)]
    output, by_name = jsonable(value), jsonable(value, by_alias=False)
    if isinstance(value, str) and not others:
        return {"output": output}
    about = {"name": type(value).__name__, "instead_of": others, "by_name": None if by_name == output else by_name}
    return {"output": output, "output_type": about}


def read_output(output: Any, about: dict[str, Any] | None, annotation: Any) -> Any:
    about = about or {"name": "str" if isinstance(output, str) else "", "instead_of": [], "by_name": None}
    value: Any
    try:
        value = load({"type": about["name"], "value": about["by_name"] or output}, annotation)
        is_whole = jsonable(value) == output
    except ValueError:
        is_whole = False
    if not is_whole:  # the reader's class need not be the writer's
        value = TypeAdapter(_member(annotation, about["name"])).validate_json(to_json(output))
    if type(value).__name__ in about["instead_of"]:
        raise ValueError(f"The output is a {about['name']}, not a {type(value).__name__}.")
    return value


def evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    """One alone, since its neighbour may name what only a type checker imports."""
    holder: Any = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return get_type_hints(holder, names, include_extras=True)["it"]
    except NameError as error:
        raise TypeError(
            f"The type {annotation!r} is needed at run time, so define or import it in its module."
        ) from error


def union_of(members: Iterable[Any]) -> Any:
    return Union[(*members,)]


def _members(annotation: Any) -> tuple[Any, ...]:
    with suppress(AttributeError):
        annotation = annotation.__value__  # of a `type` statement
    inner = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    is_union = get_origin(inner) in (Union, UnionType)
    return tuple(member for each in get_args(inner) for member in _members(each)) if is_union else (annotation,)


def _class_of(member: Any) -> Any:
    return _class_of(get_args(member)[0]) if get_origin(member) is Annotated else get_origin(member) or member


def _member(annotation: Any, name: str) -> Any:
    if annotation is Any:
        return _NEED_NO_ANNOTATION.get(name, Any)
    named = [each for each in _members(annotation) if getattr(_class_of(each), "__name__", None) == name]
    return union_of(named) if named else annotation
