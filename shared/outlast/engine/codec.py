"""Payloads as bytes: JSON, compressed, sealed with its owner's key, inline when small and in a blob when not.

The first byte names the format, so formats can be added without touching what is stored.
"""

import hashlib
import hmac
import json
import zlib
from typing import Any

from cryptography.exceptions import InvalidTag

from outlast.engine.keyring import DEPLOYMENT, Keyring
from outlast.engine.ports import Blobs
from outlast.engine.sealing import seal, unseal

INLINE_LIMIT = 64 * 1024
_SEALED, _IN_BLOB = b"\x01", b"\x02"


class CorruptHistory(Exception):
    """Something stored is missing, or is not what was written."""


class Codec:
    """It may have to fetch a key, so it is not for use under a run's lock."""

    def __init__(self, blobs: Blobs, keyring: Keyring) -> None:
        self.blobs, self.keyring = blobs, keyring

    def encode(self, owner: str, value: object) -> bytes:
        """A blob is written at once, under the owner's prefix, so it exists before anything refers to it."""
        # Half a surrogate pair is not text: no provider or JSON reader would take it back.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        data = _SEALED + seal(self.keyring.of(owner), owner, zlib.compress(text))
        if len(data) <= INLINE_LIMIT:
            return data
        name = f"{owner}/{hashlib.sha256(data).hexdigest()}"
        self.blobs.put(name, data)
        return _IN_BLOB + name.encode()

    def decode(self, owner: str, data: bytes) -> Any:
        key = self.keyring.of(owner)
        if data.startswith(_IN_BLOB):
            data = self._fetch(data[1:].decode(errors="replace"))
        if not data.startswith(_SEALED):
            raise CorruptHistory("a payload is in an unknown format")
        try:
            text = zlib.decompress(unseal(key, owner, data[1:]))
        except (InvalidTag, ValueError):
            raise CorruptHistory("a payload was altered") from None
        return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity

    def digest(self, text: str) -> bytes:
        """For storing in the clear. It is keyed, so that a copy of the database cannot confirm a guess at `text`."""
        return hmac.digest(self.keyring.of(DEPLOYMENT), text.encode(errors="surrogatepass"), "sha256")

    def _fetch(self, name: str) -> bytes:
        try:
            data = self.blobs.get(name)
        except KeyError:
            raise CorruptHistory(f"the payload {name} is missing") from None
        if not name.endswith(hashlib.sha256(data).hexdigest()):
            raise CorruptHistory(f"the payload {name} was altered")
        return data
