"""The part of a named agent's conversation that its next op starts from."""

from collections import Counter

from pydantic_core import to_json

from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.reset import NOTES_CALL_ID
from outlast.loop.limits import Limits
from outlast.loop.transcript import Transcript

OUTLINE_CHARS = 2000
NOTICE = "[The rest of this exchange was too large to keep.]"


def window_of(run: Run, transcript: Transcript, most: int, limits: Limits) -> list[Json]:
    """Cut at a user's message, so calls and results stay together. It leaves half of a request for the op itself."""
    exchanges: list[list[Json]] = []
    for message in map(_without_notes, transcript.without_held_steers().to_go_on_from(run)):
        kinds = {part["part_kind"] for part in message["parts"]}
        if "user-prompt" in kinds and kinds <= {"user-prompt", "system-prompt"}:
            exchanges.append([])
        if exchanges and kinds:
            exchanges[-1].append(message)

    window: list[Json] = []
    caps = (limits.max_request_bytes, limits.budget_tokens)  # a budget counts a token for each byte
    whole = room = min(cap or float("inf") for cap in caps) / 2
    for exchange in reversed(exchanges):
        if len(exchange) > most or _size(exchange) > whole:  # it must not take all before it along
            exchange = _outline(exchange)
        room -= _size(exchange)
        if room < 0 or len(window) + len(exchange) > most:
            break
        window[:0] = exchange
    return window


def _size(messages: list[Json]) -> int:
    return sum(len(to_json(message["parts"])) for message in messages)


def _without_notes(message: Json) -> Json:
    """Each op is shown the latest afresh."""
    return message | {"parts": [part for part in message["parts"] if part.get("tool_call_id") != NOTES_CALL_ID]}


def _outline(exchange: list[Json]) -> list[Json]:
    """The start of what was asked and of what was answered, and which calls were made, lest they be made again."""
    asked = next(part for part in exchange[0]["parts"] if part["part_kind"] == "user-prompt")
    pieces = asked["content"] if isinstance(asked["content"], list) else [asked["content"]]
    text = " ".join(piece for piece in pieces if isinstance(piece, str))
    answer = "".join(part["content"] for part in exchange[-1]["parts"] if part["part_kind"] == "text")
    results = (part for message in exchange for part in message["parts"] if part["part_kind"] == "tool-return")
    made = Counter(f"{part['tool_name'][:64]} ({part.get('outcome', 'success')})" for part in results)
    calls = ", ".join(f"{count} of {call}" for call, count in made.items())[:OUTLINE_CHARS]
    notice = f"{NOTICE}\n[Its calls: {calls}.]" if calls else NOTICE
    request = {"kind": "request", "parts": [asked | {"content": f"{text[:OUTLINE_CHARS]}\n{notice}"}]}
    reply = exchange[-1] | {"parts": [{"part_kind": "text", "content": answer[:OUTLINE_CHARS]}]}
    return [request, reply] if answer else [request]
