"""Take credentials out of an error's text, which a model and every role may read."""

import json
import os
import re

SHORTEST_SECRET = 8  # a shorter value would match ordinary words
_NAMES_A_SECRET = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)$")
_IN_URLS_AND_HEADERS = re.compile(
    r"""
    (?<=://) [^/\s'"]{1,512} (?=@)
    | (?P<parameter> [?&][\w.-]{0,40}(key|token|secret|sig|pass|auth|credential)[\w.-]{0,40}= ) [^\s&'"]+
    | (?P<header> (authorization|cookie|api[-_]?key|[-_]token|secret|password) (['"]?\s?[:=]|['"],) \s?(b?['"])? )
      [^\n'",)}]+
    | (?P<scheme> \bBearer[ ] (?=\S{0,512}\d) ) [^\s&'"]+
    """,
    re.IGNORECASE | re.VERBOSE,
)


def without_credentials(text: str) -> str:
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_URLS_AND_HEADERS.sub(lambda at: f"{at['parameter'] or at['header'] or at['scheme'] or ''}***", text)


def _secrets() -> set[str]:
    """The deployment's, and whatever else in the environment is named like one."""
    given = json.loads(os.environ.get("OUTLAST_SECRETS", "{}"))
    values = (value for name, value in os.environ.items() if name in given or _NAMES_A_SECRET.search(name))
    return {value for value in values if len(value) >= SHORTEST_SECRET}
