"""Show a model's or a user's text to a person without letting it move the cursor or reorder itself."""

import re

# Control characters other than tab and newline, and the marks that hide or reorder text.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """They become JSON escapes, so JSON stays the same JSON."""
    return _UNSEEN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
