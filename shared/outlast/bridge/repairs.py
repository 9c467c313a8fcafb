"""What providers refuse in a history, and that history without it. No message is changed in place."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import ModelAPIError
from pydantic_ai.messages import (
    BinaryContent,
    CompactionPart,
    FilePart,
    FileUrl,
    ImageUrl,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    NativeToolSearchCallPart,
    NativeToolSearchReturnPart,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
    UploadedFile,
    UserPromptPart,
)

IMAGE_NOTICE = "[An image was removed here, because the request was too large for the model's provider.]"
LEFT_OUT = "[{} left out here, because the model's provider refused the request.]"
SHORT_RESULT_CHARS = 200


def _says(*patterns: str) -> Callable[[Exception], bool]:
    """Providers give most of these refusals no code of their own, and gateways pass on only the text."""
    pattern = re.compile("|".join(patterns), re.IGNORECASE)
    return lambda error: isinstance(error, ModelAPIError) and bool(pattern.search(str(error).replace("`", "")))


is_too_large = _says(
    r"status_code: 413",
    r"image (dimensions )?exceeds? (\d+ MB )?max",  # Anthropic, Bedrock
    r"request payload size exceeds the limit",  # Google
)
is_too_long = _says(r"context[ _](length|window)", r"(prompt|input) is too long")
has_stale_provider_state = _says(
    r"item with id \S+ not found",  # OpenAI, as are the next three
    r"expected an ID that (begins with|contains)",
    r"was provided without its required",
    r"invalid_encrypted_content|encrypted content .{0,200}could not be verified",
    r"corrupted thought signature|thought signature is not valid",  # Google signs calls and text too
)
has_stale_thinking = _says(  # Anthropic, Bedrock
    r"invalid (signature|data) in (redacted_)?thinking block",
    r"thinking blocks in the latest assistant message cannot be modified",
    r"each thinking block must contain",
    r"thinking\.signature: field required",
    r"final block in an assistant message cannot be thinking",
    r"block is bound to a different conversation",
)


def _without(messages: list[ModelMessage], goes: Callable[[Any], bool], notice: str) -> list[ModelMessage]:
    def strip(value: Any) -> Any:
        match value:
            case BinaryContent() | FileUrl() | UploadedFile() if goes(value):
                return notice
            case FilePart() if goes(value.content):
                return TextPart(notice)
            case UserPromptPart() | ToolReturnPart():
                return replace(value, content=strip(value.content))
            case list() | tuple():
                items = [*map(strip, value)]
                return value if items == list(value) else items
        return value

    return [replace(message, parts=strip(message.parts)) for message in messages]


def without_images(messages: list[ModelMessage]) -> list[ModelMessage]:
    def is_inline_image(file: Any) -> bool:
        return file.url.startswith("data:") if isinstance(file, ImageUrl) else getattr(file, "is_image", False)

    return _without(messages, is_inline_image, IMAGE_NOTICE)


def with_only_media(messages: list[ModelMessage], media: Sequence[str]) -> list[ModelMessage]:
    def is_other(file: Any) -> bool:
        kind = file.kind.removesuffix("-url") if file.kind.endswith("-url") else file.media_type.partition("/")[0]
        return (kind if kind in ("image", "audio", "video") else "document") not in media

    return _without(messages, is_other, "[A file was left out here, because this model cannot read its kind.]")


def without_old_files(messages: list[ModelMessage]) -> list[ModelMessage]:
    old = _after_response(messages, 0)
    return [*_without(messages[:old], bool, LEFT_OUT.format("A file was")), *messages[old:]]


def without_thinking(messages: list[ModelMessage]) -> list[ModelMessage]:
    return [
        replace(message, parts=[part for part in message.parts if not isinstance(part, ThinkingPart)])
        if isinstance(message, ModelResponse)
        else message
        for message in messages
    ]


def without_provider_state(messages: list[ModelMessage]) -> list[ModelMessage]:
    def unbound(response: ModelResponse) -> ModelResponse:
        parts: list[ModelResponsePart] = []
        for part in response.parts:
            match part:
                case CompactionPart() | NativeToolSearchReturnPart():
                    parts.append(part)  # the only record of earlier turns, or of the tools that were found
                case NativeToolSearchCallPart():
                    parts.append(replace(part, id=None))
                case NativeToolCallPart() | NativeToolReturnPart():
                    pass  # sent back by id, and refused without the reasoning that led to it
                case _:
                    parts.append(replace(part, id=None, provider_details=None))
        return replace(response, parts=parts, provider_response_id=None, provider_details=None)

    return [unbound(m) if isinstance(m, ModelResponse) else m for m in without_thinking(messages)]


def without_filtered_replies(messages: list[ModelMessage]) -> list[ModelMessage]:
    notice = TextPart("[A reply was blocked by a content filter.]")
    return [ModelResponse([notice]) if is_filtered(message) else message for message in messages]


def is_filtered(message: ModelMessage) -> bool:
    return isinstance(message, ModelResponse) and message.finish_reason == "content_filter"


def without_unanswered(messages: list[ModelMessage], new_parts: int) -> list[ModelMessage]:
    """Less what earlier runs left after the last response, which the provider has never taken."""

    def blank(part: Any) -> Any:
        if part.part_kind == "tool-return":
            return replace(part, content=LEFT_OUT.format("The call was made. Its result is"), tool_kind=None)
        return replace(part, content=LEFT_OUT.format("A message is")) if isinstance(part, UserPromptPart) else part

    start = _after_response(messages, 0)
    parts = [part for message in messages[start:] if isinstance(message, ModelRequest) for part in message.parts]
    last: Any = messages[-1]
    return [*messages[:start], replace(last, parts=[*map(blank, parts[:-new_parts]), *parts[-new_parts:]])]


def without_old_exchanges(messages: list[ModelMessage], responses: int) -> list[ModelMessage]:
    """Only the system prompt, and all from the request that led to the last so many responses."""
    if not (start := _after_response(messages, responses)):
        return messages
    system = [part for message in messages[:start] for part in message.parts if isinstance(part, SystemPromptPart)]
    return [ModelRequest([*system, UserPromptPart(LEFT_OUT.format("Earlier messages are"))]), *messages[start:]]


def with_short_results(messages: list[ModelMessage], responses: int) -> list[ModelMessage]:
    """Except those of the last so many responses' calls."""

    def short(part: Any) -> Any:
        if part.part_kind == "tool-return" and len(text := part.model_response_str()) > 2 * SHORT_RESULT_CHARS:
            return replace(part, content=text[:SHORT_RESULT_CHARS] + LEFT_OUT.format("The rest is"), tool_kind=None)
        return part

    whole = _after_response(messages, responses - 1) if responses else len(messages)
    old: list[Any] = messages[:whole]
    return [*(replace(message, parts=[*map(short, message.parts)]) for message in old), *messages[whole:]]


def _after_response(messages: list[ModelMessage], from_the_end: int) -> int:
    ends = [index + 1 for index, message in enumerate(messages) if isinstance(message, ModelResponse)]
    return ends[-1 - from_the_end] if from_the_end < len(ends) else 0
