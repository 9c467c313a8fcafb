"""Calls that the model must see although the conversation is cut, such as the one that saved its notes."""

from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart

from outlast.engine.workflow import Json
from outlast.loop.step import CURRENT_STEP


def reminder(tool: str, id: str | None, arguments: Json, result: str) -> Json:
    return {"tool": tool, "id": id, "arguments": arguments, "result": result}


def reminders(shown: list[ModelMessage]) -> list[ModelMessage]:
    """Less any that are in `shown`.

    Never as a user's message: the model wrote them, perhaps from text that it should not trust.
    """
    made = {(c.tool_name, c.tool_call_id) for m in shown if isinstance(m, ModelResponse) for c in m.tool_calls}
    return [
        message
        for call in CURRENT_STEP.get().offered.reminders
        if (call["tool"], call["id"]) not in made
        for message in (
            ModelResponse([ToolCallPart(call["tool"], call["arguments"], call["id"])]),
            ModelRequest([ToolReturnPart(call["tool"], call["result"], call["id"])]),
        )
    ]


class RemindAfterTheInput(AbstractCapability[Any]):
    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        if not (calls := reminders(messages)):
            return messages
        last: Any = messages[-1]
        return [*messages, *calls[:-1], replace(last, parts=calls[-1].parts)]
