"""What a tool declares about itself."""

import hashlib
import json

from pydantic import TypeAdapter
from pydantic_ai import ToolDefinition

from outlast.loop.names import Labels
from outlast.loop.policy import EFFECTS, Effect

MAX_RETRIES = 1000  # of one call, whether declared or asked for
_LABELS = TypeAdapter(Labels)
_SETS = ("required", "enum", "type", "anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def effect_of(tool: ToolDefinition) -> Effect:
    hinted = "read_only" if tool.annotations and tool.annotations.read_only else "write"
    declared = (tool.metadata or {}).get("effect", hinted)
    for effect in EFFECTS:
        if declared == effect:
            return effect
    raise ValueError(f"Tool {tool.name!r} declares the effect {declared!r}; it must be one of {', '.join(EFFECTS)}.")


def labels_of(tool: ToolDefinition) -> set[str]:
    declared = (tool.metadata or {}).get("labels", ())
    return {*(_LABELS.validate_python(declared) if declared else ()), f"effect:{effect_of(tool)}"}


def retries_of(tool: ToolDefinition) -> int:
    declared = (tool.metadata or {}).get("retries", 0)
    if type(declared) is not int or not 0 <= declared <= MAX_RETRIES:
        raise ValueError(f"Tool {tool.name!r} declares {declared!r} `retries`; it must be from 0 to {MAX_RETRIES}.")
    for repeats in ("retries", "durable"):
        if declares(tool, repeats) and declares(tool, "at_most_once"):
            raise ValueError(f"Tool {tool.name!r} declares both `{repeats}` and `at_most_once`. Choose one.")
    return declared


def runs_side_by_side(tool: ToolDefinition, *, shares_state: bool) -> bool:
    """A client's calls are put to it together, and it runs them in what order it likes."""
    return (tool.kind == "external" or (effect_of(tool) == "read_only" and not shares_state)) and not tool.sequential


def is_safe_to_repeat(tool: ToolDefinition, recovery: str) -> bool:
    declared = (
        effect_of(tool) == "read_only"
        or declares(tool, "idempotent")
        or (tool.annotations and tool.annotations.idempotent)
    )
    return bool(recovery == "always" or declared) and not declares(tool, "at_most_once")


def declares(tool: ToolDefinition | None, flag: str) -> bool:
    return bool(tool and tool.metadata and tool.metadata.get(flag))


def fingerprint(tool: ToolDefinition) -> str:
    """Changes with the tool's effect or what its schema accepts, but not with its wording or its order."""
    return _digest(tool, _in_order(_without_wording(tool.parameters_json_schema)))


def is_unchanged(tool: ToolDefinition, recorded: str | None) -> bool:
    """A fingerprint from format 1 has the schema's lists in the order that they had."""
    return recorded == fingerprint(tool) or recorded == _digest(tool, _without_wording(tool.parameters_json_schema))


def _digest(tool: ToolDefinition, schema: object) -> str:
    return hashlib.sha256(json.dumps([effect_of(tool), schema], sort_keys=True).encode()).hexdigest()[:16]


def _in_order(schema: object, keyword: str = "") -> object:
    """A value such as a `default` or one of an `enum` is data, in which order counts."""
    if isinstance(schema, list):
        items = schema if keyword == "enum" else [_in_order(item) for item in schema]
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True)) if keyword in _SETS else items
    if not isinstance(schema, dict):
        return schema
    if keyword in _BY_NAME:
        return {name: _in_order(value) for name, value in schema.items()}
    return {key: value if key in ("const", "default") else _in_order(value, key) for key, value in schema.items()}


def _without_wording(schema: object) -> object:
    if isinstance(schema, list):
        return [_without_wording(item) for item in schema]
    if isinstance(schema, dict):
        # A property that is itself named "description" holds a schema, not a string.
        wording = [key for key in ("description", "title") if isinstance(schema.get(key), str)]
        return {key: _without_wording(value) for key, value in schema.items() if key not in wording}
    return schema
