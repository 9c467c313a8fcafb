"""Repair a history that a provider refuses, and send it once more."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import ModelAPIError, RetryModelRequest, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback, WrapModelRequestHandler
from pydantic_ai.messages import (
    BinaryContent,
    CompactionPart,
    FilePart,
    ImageUrl,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    NativeToolSearchCallPart,
    NativeToolSearchReturnPart,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext

IMAGE_NOTICE = "[An image was removed here, because the request was too large for the model's provider.]"


@dataclass(frozen=True)
class Repair:
    """When `matches(error)`, the history becomes `repair(messages)`.

    `repair` is called more than once, and must build new messages and parts rather than change those it is given.
    """

    matches: Callable[[Exception], bool]
    repair: Callable[[list[ModelMessage]], list[ModelMessage]]


# Those chosen for the request in flight. The capability itself is shared by every run.
_CHOSEN: ContextVar[list[Repair]] = ContextVar("chosen_repairs")


@dataclass
class SelfHealing(AbstractCapability[Any]):
    """Resend a request once, without the images, provider ids or thinking for which it was refused."""

    repairs: Sequence[Repair] = ()  # in addition to the built-in ones

    @classmethod
    def from_spec(cls) -> "SelfHealing":
        return cls()  # a spec cannot hold functions

    def get_ordering(self) -> CapabilityOrdering:
        # The innermost capability sees an error first, so a model is healed before it is given up on.
        return CapabilityOrdering(position="innermost", wrapped_by=[ModelFallback])

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        token = _CHOSEN.set([])
        try:
            response = await handler(request_context)
            if chosen := _CHOSEN.get():  # only now, so that a repair that does not help loses nothing
                ctx.messages[:] = _repaired(ctx.messages, chosen)
            return response
        finally:
            _CHOSEN.reset(token)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        # Each attempt starts again from the messages of the first.
        request_context.messages = _repaired(request_context.messages, _CHOSEN.get())
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """Pydantic AI does not call this once a stream has begun."""
        if not (chosen := _CHOSEN.get()):
            matching = [rule for rule in (*_BUILT_IN, *self.repairs) if _matches(rule, error)]
            if _repaired(request_context.messages, matching) != request_context.messages:
                chosen += matching
                raise RetryModelRequest
        raise error


def _matches(rule: Repair, error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):  # every member of a fallback failed
        return any(_matches(rule, member) for member in error.exceptions)
    return rule.matches(error)


def _repaired(messages: list[ModelMessage], rules: Sequence[Repair]) -> list[ModelMessage]:
    for rule in rules:
        messages = rule.repair(list(messages))
    return messages


def _says(*patterns: str) -> Callable[[Exception], bool]:
    """Providers give most of these refusals no code of their own, and gateways pass on only the text."""
    pattern = re.compile("|".join(patterns), re.IGNORECASE)
    return lambda error: isinstance(error, ModelAPIError) and bool(pattern.search(str(error).replace("`", "")))


def _without_images(messages: list[ModelMessage]) -> list[ModelMessage]:
    def strip(value: Any) -> Any:
        match value:
            case BinaryContent(is_image=True):
                return IMAGE_NOTICE
            case ImageUrl(url=url) if url.startswith("data:"):
                return IMAGE_NOTICE
            case FilePart(content=BinaryContent(is_image=True)):
                return TextPart(IMAGE_NOTICE)
            case UserPromptPart() | ToolReturnPart():
                return replace(value, content=strip(value.content))
            case list() | tuple():
                items = [*map(strip, value)]
                return value if items == list(value) else items
        return value

    return [replace(message, parts=strip(message.parts)) for message in messages]


def _without_thinking(messages: list[ModelMessage]) -> list[ModelMessage]:
    return [
        replace(message, parts=[part for part in message.parts if not isinstance(part, ThinkingPart)])
        if isinstance(message, ModelResponse)
        else message
        for message in messages
    ]


def _without_provider_state(messages: list[ModelMessage]) -> list[ModelMessage]:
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

    return [unbound(m) if isinstance(m, ModelResponse) else m for m in _without_thinking(messages)]


_BUILT_IN = (
    Repair(
        _says(
            r"status_code: 413",
            r"image (dimensions )?exceeds? (\d+ MB )?max",  # Anthropic, Bedrock
            r"request payload size exceeds the limit",  # Google
        ),
        _without_images,
    ),
    Repair(
        _says(
            r"item with id \S+ not found",  # OpenAI, as are the next three
            r"expected an ID that (begins with|contains)",
            r"was provided without its required",
            r"invalid_encrypted_content|encrypted content .{0,200}could not be verified",
            r"corrupted thought signature|thought signature is not valid",  # Google signs calls and text too
        ),
        _without_provider_state,
    ),
    Repair(
        _says(  # Anthropic, Bedrock
            r"invalid (signature|data) in (redacted_)?thinking block",
            r"thinking blocks in the latest assistant message cannot be modified",
            r"each thinking block must contain",
            r"thinking\.signature: field required",
            r"final block in an assistant message cannot be thinking",
            r"block is bound to a different conversation",
        ),
        _without_thinking,
    ),
)
