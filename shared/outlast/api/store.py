"""What the api keeps for itself: keys and the manifest."""

import hashlib
import secrets

from outlast.engine.database import Database, load_queries
from outlast.loop.manifest import Manifest
from outlast.wire import Key, Role

SQL = load_queries("outlast.api")
FIRST_KEY_ID = "first"


def generate_key() -> str:
    return f"olk_{secrets.token_urlsafe(32)}"


def put_key(database: Database, id: str, key: str, role: Role, name: str, tenant: str | None = None) -> Key:
    return Key(**database.all(SQL["put_key"], id=id, digest=_digest(key), name=name, role=role, tenant=tenant)[0])


def find_key(database: Database, key: str) -> Key | None:
    row = database.one(SQL["find_key"], digest=_digest(key))
    return Key(**row) if row else None


def list_keys(database: Database, tenant: str | None, after: str, limit: int) -> list[Key]:
    return [Key(**row) for row in database.all(SQL["list_keys"], tenant=tenant, after=after, limit=limit)]


def revoke_key(database: Database, id: str, tenant: str | None) -> Key | None:
    row = database.one(SQL["revoke_key"], id=id, tenant=tenant)
    return Key(**row) if row else None


def publish_manifest(database: Database, manifest: Manifest) -> None:
    database.all(SQL["publish_manifest"], body=manifest.model_dump_json())


def read_manifest(database: Database) -> Manifest | None:
    row = database.one(SQL["read_manifest"])
    return Manifest.model_validate(row["body"]) if row else None


def _digest(key: str) -> bytes:
    # A generated key has 256 random bits, so a fast hash is enough.
    return hashlib.sha256(key.encode(errors="replace")).digest()
