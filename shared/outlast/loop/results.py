"""Make a tool's result fit to store: within the caps, and JSON that reads back."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from pydantic_ai.messages import ModelRequestPart, ToolReturnPart
from pydantic_core import from_json

from outlast.bridge.errors import describe
from outlast.bridge.messages import dump_parts, json_size, load_parts
from outlast.engine.workflow import Json
from outlast.text import first_bytes

MARKER = "…[truncated]"


def fit(parts: Sequence[ModelRequestPart], max_chars: int, max_bytes: int) -> list[Json]:
    result = cast(ToolReturnPart, parts[0])
    name = result.tool_name[:128]
    try:
        stored, *rest = load_parts(_as_stored(dump_parts(parts)))
        result = cast(ToolReturnPart, stored)
        text = result.model_response_str(wrap_if_error=False)
    except (ValueError, RecursionError) as error:
        return _refused(result, f"`{name}` ran, but its result cannot be stored as JSON. {describe(error)[:500]}")

    cut = text
    # Pydantic AI reads the results of its own typed tools back, so those are not cut for length.
    if max_chars and len(text) > max_chars and result.tool_kind is None:
        cut = f"{text[:max_chars]}\n[`{name}` passed tool_output_limit ({max_chars} characters)]{MARKER}"
    if max_bytes:
        over = f"`{name}` passed max_result_bytes ({max_bytes})"
        files = ToolReturnPart(name, result.files, result.tool_call_id, metadata=result.metadata)
        extras = [files, *rest] if result.files or result.metadata or rest else []
        room = max_bytes - (json_size(dump_parts(extras)) if extras else 0)
        if room < 0:
            return _refused(result, f"{over}, so its result was dropped. The call itself ran.")
        if len(cut.encode()) > room:
            notice = f"\n[{over}]{MARKER}"
            cut = first_bytes(text, max(0, room - len(notice.encode()))) + notice
    if cut is not text:
        result = replace(result, content=[cut, *result.files] if result.files else cut, tool_kind=None)
    return dump_parts([result, *rest])


def _as_stored(parts: list[Json]) -> list[Json]:
    """Read back as the codec will give it, so that what cannot be read fails here and not in a later turn."""
    stored: list[Json] = from_json(json.dumps(parts, ensure_ascii=False).encode(errors="replace"))
    return stored


def _refused(result: ToolReturnPart, text: str) -> list[Json]:
    return dump_parts([ToolReturnPart(result.tool_name, text, result.tool_call_id, outcome="failed")])
