"""Payloads as bytes: compressed JSON, inline when small and in a blob when not.

The first byte names the format, so formats can be added without touching what is stored.
"""

import hashlib
import json
import zlib
from typing import Any

from outlast.engine.ports import Blobs

INLINE_LIMIT = 64 * 1024
_DEFLATED, _IN_BLOB = b"\x01", b"\x02"


class CorruptHistory(Exception):
    """Something stored is missing, or is not what was written."""


class Codec:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def encode(self, owner: str, value: object) -> bytes:
        """A blob is written at once, under the owner's prefix, so it exists before anything refers to it."""
        # Half a surrogate pair is not text: no provider or JSON reader would take it back.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        data = _DEFLATED + zlib.compress(text)
        if len(data) <= INLINE_LIMIT:
            return data
        key = f"{owner}/{hashlib.sha256(data).hexdigest()}"
        self._blobs.put(key, data)
        return _IN_BLOB + key.encode()

    def decode(self, data: bytes) -> Any:
        if data.startswith(_IN_BLOB):
            data = self._fetch(data[1:].decode(errors="replace"))
        if not data.startswith(_DEFLATED):
            raise CorruptHistory("a payload is in an unknown format")
        try:
            # JSON has no NaN or infinity.
            return json.loads(zlib.decompress(data[1:]), parse_constant=lambda _: None)
        except zlib.error as error:
            raise CorruptHistory("a payload was altered") from error

    def _fetch(self, key: str) -> bytes:
        try:
            data = self._blobs.get(key)
        except KeyError:
            raise CorruptHistory(f"the payload {key} is missing") from None
        if not key.endswith(hashlib.sha256(data).hexdigest()):
            raise CorruptHistory(f"the payload {key} was altered")
        return data
