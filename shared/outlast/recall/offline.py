"""A scripted model that knows only what is in its request. It reads `The X is Y.` and `What is the X?`."""

import json
import re

from pydantic_ai import ModelMessage, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlast.features.episodes.step import INSTRUCTIONS as OF_A_PASS
from outlast.features.reset import NOTES_CALL_ID

_FACT = re.compile(r"\bThe ([\w ]+?) is ([\w-]+)")


def _respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    parts = [part for message in messages for part in message.parts]
    said = [str(part.content) for part in parts if isinstance(part, UserPromptPart)][-1]
    if info.instructions == OF_A_PASS:
        facts = [
            {"subject": f"The {subject}", "relation": "is", "object": value, "episodes": [episode["id"]]}
            for episode in json.loads(said)
            for subject, value in _FACT.findall(episode["text"])
        ]
        return ModelResponse([TextPart(json.dumps({"facts": facts}))])
    texts = [
        part.args_as_json_str() if isinstance(part, ToolCallPart) else getattr(part, "content", "") for part in parts
    ]
    known = dict(_FACT.findall(" ".join(map(str, [info.instructions, *texts, said]))))
    if asked := re.search(r"What is the ([\w ]+)\?", said):
        return ModelResponse([TextPart(known.get(asked[1], "unknown"))])
    if not (told := _FACT.search(said)):
        return ModelResponse([TextPart("I see.")])
    notes = " ".join(f"The {subject} is {value}." for subject, value in known.items())
    arguments = {"memory": {"action": "add", "content": told[0]}, "save_progress": {"notes": notes}}
    calls = [ToolCallPart(tool.name, arguments[tool.name]) for tool in info.function_tools]
    has_tried = len(parts) > 1 and isinstance(parts[-2], ToolCallPart) and parts[-2].tool_call_id != NOTES_CALL_ID
    return ModelResponse([TextPart(f"Noted. {told[0]}.")] if has_tried or not calls else calls)


MODEL = FunctionModel(_respond, model_name="offline")
