"""The part of a named agent's conversation that its next op starts from."""

from pydantic_core import to_json

from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.loop.transcript import NOTES_CALL_ID, Transcript


def window_of(run: Run, transcript: Transcript, most: int, max_request_bytes: int) -> list[Json]:
    """Cut at a user's message, so calls and results stay together. It leaves half of a request for the op itself."""
    messages = [kept for message in transcript.to_go_on_from(run) if (kept := _without_notes(message))["parts"]]
    start, size = len(messages), 0
    for index in reversed(range(max(0, len(messages) - most), len(messages))):
        size += len(to_json(messages[index]["parts"]))
        if max_request_bytes and size > max_request_bytes // 2:
            break
        kinds = {part["part_kind"] for part in messages[index]["parts"]}
        if "user-prompt" in kinds and kinds <= {"user-prompt", "system-prompt"}:
            start = index
    return messages[start:]


def _without_notes(message: Json) -> Json:
    """Each op is shown the latest afresh."""
    return message | {"parts": [part for part in message["parts"] if part.get("tool_call_id") != NOTES_CALL_ID]}
