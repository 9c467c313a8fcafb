"""Keep out of a history what a provider would refuse."""

from dataclasses import replace

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
)


def without_stray_results(messages: list[ModelMessage]) -> list[ModelMessage]:
    """Less each result that answers no call of the response before it, or one that is already answered."""
    kept, unanswered = list(messages), []
    for index, message in enumerate(messages):
        if isinstance(message, ModelResponse):
            unanswered = [part.tool_call_id for part in message.parts if isinstance(part, ToolCallPart)]
            continue
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                if part.tool_call_id in unanswered:
                    unanswered.remove(part.tool_call_id)
                else:
                    message = kept[index] = replace(message, parts=[p for p in message.parts if p is not part])
    return kept


def finished_parts(response: ModelResponse) -> list[ModelResponsePart]:
    """Of one that broke off: its text, the thinking that it had finished, and native calls that have their results."""
    ids = [part.tool_call_id for part in response.parts if isinstance(part, NativeToolCallPart | NativeToolReturnPart)]
    return [
        part
        for part in response.parts
        if (isinstance(part, TextPart) and part.content)
        or (isinstance(part, ThinkingPart) and (part.signature or part is not response.parts[-1]))
        or (isinstance(part, NativeToolCallPart | NativeToolReturnPart) and ids.count(part.tool_call_id) == 2)
    ]
