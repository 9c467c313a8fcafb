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


def owner_of(place: str) -> str:
    return place.partition(":")[0]


def folder_of(place: str) -> str:
    return place.replace(":", "/")


class Codec:
    """It may have to fetch a key, so it is not for use under a run's lock.

    A place is an owner's id, or that followed by `:<name>` parts, as a child run's id is. It has its owner's key,
    and a folder of blobs inside its owner's.
    """

    def __init__(self, blobs: Blobs, keyring: Keyring) -> None:
        self.blobs, self.keyring = blobs, keyring

    def encode(self, place: str, value: object, *, inline: bool = False) -> bytes:
        """A blob is written at once, so it exists before anything refers to it."""
        # Half a surrogate pair is not text: no provider or JSON reader would take it back.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        data = self.seal(place, zlib.compress(text))
        return data if inline or len(data) <= INLINE_LIMIT else self.in_blob(place, data)

    def in_blob(self, place: str, sealed: bytes) -> bytes:
        return _IN_BLOB + self._put(place, sealed).encode()

    def decode(self, place: str, data: bytes) -> Any:
        self.keyring.of(owner_of(place))  # what was erased is not corrupt
        if data.startswith(_IN_BLOB):
            data = self._fetch(data[1:].decode(errors="replace"))
        text = zlib.decompress(self.unseal(place, data))
        return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity

    def put_file(self, place: str, data: bytes) -> str:
        """Returns the SHA-256 of the sealed blob, which names it."""
        return self._put(place, self.seal(place, data)).rpartition("/")[2]

    def get_file(self, place: str, digest: str) -> bytes:
        return self.unseal(place, self._fetch(f"{folder_of(place)}/{digest}"))

    def digest(self, text: str) -> bytes:
        """For storing in the clear. It is keyed, so that a copy of the database cannot confirm a guess at `text`."""
        return hmac.digest(self.keyring.of(DEPLOYMENT), text.encode(errors="surrogatepass"), "sha256")

    def seal(self, place: str, data: bytes) -> bytes:
        owner = owner_of(place)
        return _SEALED + seal(self.keyring.of(owner), owner, data)

    def unseal(self, place: str, data: bytes) -> bytes:
        key = self.keyring.of(owner := owner_of(place))
        if not data.startswith(_SEALED):
            raise CorruptHistory("a payload is in an unknown format")
        try:
            return unseal(key, owner, data[1:])
        except (InvalidTag, ValueError):
            raise CorruptHistory("a payload was altered") from None

    def _put(self, place: str, data: bytes) -> str:
        self.blobs.put(name := f"{folder_of(place)}/{hashlib.sha256(data).hexdigest()}", data)
        return name

    def _fetch(self, name: str) -> bytes:
        try:
            data = self.blobs.get(name)
        except KeyError:
            raise CorruptHistory(f"the payload {name} is missing") from None
        if not name.endswith(hashlib.sha256(data).hexdigest()):
            raise CorruptHistory(f"the payload {name} was altered")
        return data
