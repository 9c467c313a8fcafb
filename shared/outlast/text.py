"""A model's, a tool's or a user's words, as text to pass on or to show."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

# Control characters other than tab and newline, and the marks that hide or reorder text.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def first_bytes(text: str, most: int | None) -> str:
    """Whole characters only."""
    return text.encode(errors="replace")[:most].decode(errors="ignore")


def visible(text: str) -> str:
    """It cannot move the cursor or reorder itself. The marks become JSON escapes, so JSON stays the same JSON."""
    return _UNSEEN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def by_field(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors, without the values."""
    return "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}".lstrip(": ") for error in errors)


def unfenced(text: str) -> str:
    found = re.search(r"```(?:json)?\s*\n(.*)```", text, re.S | re.I)
    return found[1] if found and not text.lstrip().startswith(("{", "[", '"')) else text
