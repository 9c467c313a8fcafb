"""What a tool declares about itself."""

import hashlib
import json

from pydantic import TypeAdapter
from pydantic_ai import ToolDefinition

from outlast.loop.names import Labels
from outlast.loop.policy import EFFECTS, Effect

_LABELS = TypeAdapter(Labels)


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


def runs_side_by_side(tool: ToolDefinition) -> bool:
    """A client's calls are put to it together, and it runs them in what order it likes."""
    return (tool.kind == "external" or effect_of(tool) == "read_only") and not tool.sequential


def declares(tool: ToolDefinition | None, flag: str) -> bool:
    return bool(tool and tool.metadata and tool.metadata.get(flag))


def fingerprint(tool: ToolDefinition) -> str:
    """Changes with the tool's effect or what its schema accepts, but not with its wording."""
    text = json.dumps([effect_of(tool), _without_wording(tool.parameters_json_schema)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_wording(schema: object) -> object:
    if isinstance(schema, list):
        return [_without_wording(item) for item in schema]
    if isinstance(schema, dict):
        # A property that is itself named "description" holds a schema, not a string.
        wording = [key for key in ("description", "title") if isinstance(schema.get(key), str)]
        return {key: _without_wording(value) for key, value in schema.items() if key not in wording}
    return schema
