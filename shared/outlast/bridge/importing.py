"""What a run starts from, as Pydantic AI's own objects."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
    repair_messages,
    sanitize_messages,
)

from outlast.bridge.messages import Json, dump_parts, load, load_parts


class InvalidTask(ValueError):
    def __init__(self, field: str, cause: object) -> None:
        super().__init__(f"`{field}` is not valid: {cause}")
        self.field = field


def import_prompt(input: str | list[Any] | None) -> str | Sequence[UserContent] | None:
    if not isinstance(input, list):
        return input
    try:
        [part] = load_parts([{"part_kind": "user-prompt", "content": input}])
    except ValueError as error:
        raise InvalidTask("input", error) from error
    assert isinstance(part, UserPromptPart)
    if [kept for message in _sanitized([ModelRequest([part])]) for kept in message.parts] != [part]:
        # Such a file would be read with the deployment's own rights, not the caller's.
        raise InvalidTask("input", "a file must be inline, or at an http or https URL that is not local")
    return part.content


def export_prompt(prompt: object) -> Any:
    if not (prompt and isinstance(prompt, str | list | tuple)):
        raise InvalidTask("input", "`input_factory` must return text or a list of content, and not an empty one")
    return dump_parts([UserPromptPart(prompt)])[0]["content"]


def import_history(history: Sequence[Json]) -> list[ModelMessage]:
    """A caller's, less what could speak for the system, with a result for every call so that none runs."""
    try:
        return _sanitized(_without_system_prompts(repair_messages(load(history))))
    except ValueError as error:
        raise InvalidTask("history", error) from error


def unanswered_in(history: Sequence[Json]) -> set[str]:
    """The ids of the last response's calls that have no result."""
    ids: set[str] = set()
    for message in load(history):
        if isinstance(message, ModelResponse):
            ids = {call.tool_call_id for call in message.tool_calls}
        ids -= {part.tool_call_id for part in message.parts if isinstance(part, ToolReturnPart)}
    return ids


def import_earlier(messages: Sequence[Json]) -> list[ModelMessage]:
    """Those that Outlast recorded in another run, less the system prompts that the agent had then."""
    return repair_messages(_without_system_prompts(load(messages)))


def _without_system_prompts(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """`sanitize_messages` may keep them as the user's words."""
    kept = (
        replace(message, parts=[part for part in message.parts if not isinstance(part, SystemPromptPart)])
        if isinstance(message, ModelRequest)
        else message
        for message in messages
    )
    return [message for message in kept if message.parts]


def _sanitized(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # dropping things is the point
        return sanitize_messages(messages)
