"""Outputs that no model step validated: one that a tool submitted, and one that a capability put in place."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai import AgentRunResult
from pydantic_ai._output import types_from_output_spec
from pydantic_ai.agent import AbstractAgent

from outlast.bridge.messages import Json
from outlast.typed import jsonable, stored_output


def dump(output: object, call_id: str) -> Json:
    return {"value": jsonable(output), "type": type(output).__name__, "call_id": call_id}


def load(stored: Json, agent: AbstractAgent[Any, Any]) -> object:
    """Typed again, for `after_run`. It stays plain JSON unless a declared output type reads it back unchanged."""
    for candidate in types_from_output_spec(agent.output_type):
        with suppress(Exception):
            output: object = TypeAdapter(candidate).validate_python(stored["value"])
            if dump(output, stored["call_id"]) == stored:
                return output
    return stored["value"]


def output_types(agent: AbstractAgent[Any, Any], instead: Any = None) -> Sequence[Any]:
    return types_from_output_spec(instead or agent.output_type)


def answer_in(result: AgentRunResult[Any], agent: AbstractAgent[Any, Any]) -> Json:
    tool = {"output_tool": result._output_tool_name} if result._output_tool_name else {}
    return stored_output(result.output, output_types(agent)) | tool


class InvalidResult(Exception):
    pass


def check(output: object, agent: AbstractAgent[Any, Any]) -> None:
    for candidate in types_from_output_spec(agent.output_type):
        try:
            TypeAdapter(candidate).validate_python(output, strict=True)
        except ValidationError:
            continue
        except PydanticUserError:  # an output function may return what Pydantic cannot check
            pass
        return
    raise InvalidResult(f"a capability made the output a {type(output).__name__} that does not fit `output_type`")
