"""The most tokens that a request's prompt can be, found with no tokenizer and no call to the provider."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_ai.messages import BinaryContent, FileUrl, ImageUrl, ModelMessage, ModelResponse
from pydantic_core import to_json

from outlast.bridge.boundary import Exchange
from outlast.bridge.messages import json_size

PART_TOKENS = 16  # the framing around each part
TOOL_USE_TOKENS = 600  # the prompt that a provider adds to explain tools
IMAGE_TOKENS = 8_000
LINKED_FILE_TOKENS = 100_000
_READ_BY_THE_MODEL = ("content", "args", "tool_name", "tool_call_id", "signature")


@dataclass(frozen=True)
class Estimate:
    conversation: int
    preamble: int  # instructions, tools and the output's schema

    @property
    def total(self) -> int:
        return self.conversation + self.preamble


def estimate(exchange: Exchange, run_id: str) -> Estimate:
    """What the provider last counted of this run, and a token for each byte since. No token is less than a byte."""
    conversation = 0
    for message in reversed(exchange.messages):
        # Only this run's own counts can be trusted: a caller may have written the others.
        if isinstance(message, ModelResponse) and message.run_id == run_id and message.usage.input_tokens:
            conversation += message.usage.total_tokens
            break
        conversation += size_of(message)
    parameters = exchange.parameters
    tools = [*parameters.function_tools, *parameters.output_tools]
    described = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
    schema = parameters.output_object and parameters.output_object.json_schema
    instructions = [part.content for part in parameters.instruction_parts or ()]
    added = TOOL_USE_TOKENS if tools or schema else 0
    return Estimate(conversation, json_size([described, schema, instructions]) + added)


def size_of(message: ModelMessage) -> int:
    return sum(
        PART_TOKENS + _size([getattr(part, name, None) for name in _READ_BY_THE_MODEL]) for part in message.parts
    )


def _size(value: object) -> int:
    if value is None:
        return 0
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, ImageUrl) or (isinstance(value, BinaryContent) and value.is_image):
        return IMAGE_TOKENS
    if isinstance(value, BinaryContent):
        return len(value.data)
    if isinstance(value, FileUrl):
        return LINKED_FILE_TOKENS
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return sum(map(_size, value)) + len(value)
    return len(to_json(value, bytes_mode="base64", fallback=repr))
