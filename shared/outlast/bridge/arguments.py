"""A call's arguments as a policy and an approver see them: what the tool will get, as JSON."""

import json
import math
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import ToolDefinition
from pydantic_ai.messages import ToolCallPart
from pydantic_core import from_json, to_json, to_jsonable_python

from outlast.bridge.messages import Json

_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_STORED_DEPTH = 20  # more than a call is nested in a stored entry or an API reply


def as_validated(call: ToolCallPart, validated: Json, tool: ToolDefinition) -> Json:
    """Coerced and with defaults, so 100 for "100"."""
    plain = _ANY.dump_python(validated, by_alias=True)
    shown: Json = to_jsonable_python(_spelt_out(plain), bytes_mode="base64", fallback=repr)
    if len(shown) == 1:  # a tool's only parameter may be a model, whose fields are then the schema's own
        [(name, value)], properties = shown.items(), tool.parameters_json_schema.get("properties", {})
        if isinstance(value, dict) and name not in properties and name not in call.args_as_dict():
            return value
        if isinstance(value, dict) and name in value and value.keys() == properties.keys():
            return value
    return shown


def _spelt_out(value: object) -> object:
    """JSON would turn infinity into null, which a policy could take for no amount at all."""
    if isinstance(value, dict):
        return {key: _spelt_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_spelt_out, value), key=repr)  # in the same order in every process
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def make_storable(call: ToolCallPart) -> None:
    """Arguments that JSON cannot hold become text that is not valid, so the model is asked to try again."""
    nested: object = call.args
    for _ in range(_STORED_DEPTH):
        nested = [nested]
    try:
        from_json(to_json(nested))
    except ValueError:
        call.args = json.dumps(call.args)[:1000] + "…"
