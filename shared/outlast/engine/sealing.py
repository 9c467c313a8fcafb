"""AES-256-GCM, bound to an owner."""

import hashlib
import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

NONCE_BYTES = 12


def seal(key: bytes, owner: str, plain: bytes) -> bytes:
    nonce = secrets.token_bytes(NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, owner.encode())


def unseal(key: bytes, owner: str, sealed: bytes) -> bytes:
    """Raises `InvalidTag` or `ValueError` if it was altered, or is another key's or another owner's."""
    return AESGCM(key).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], owner.encode())


class LocalMasterKey:
    """In place of KMS, for a deployment on one machine."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.id = f"local:{hashlib.sha256(key).hexdigest()[:16]}"

    def wrap(self, owner: str, key: bytes) -> bytes:
        return seal(self._key, owner, key)

    def unwrap(self, owner: str, wrapped: bytes) -> bytes:
        return unseal(self._key, owner, wrapped)

    def rewrap(self, owner: str, wrapped: bytes) -> bytes:
        return self.wrap(owner, self.unwrap(owner, wrapped))
