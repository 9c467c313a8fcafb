"""API keys, of which only a hash is stored."""

import hashlib
import secrets
from collections.abc import Sequence

from outlast.engine import audit
from outlast.engine.database import Database, Session, load_queries
from outlast.wire import Key, Role

SQL = load_queries("outlast.api")
FIRST_KEY_ID = "first"


def generate_key() -> str:
    return f"olk_{secrets.token_urlsafe(32)}"


def put_key(
    database: Database,
    id: str,
    key: str,
    role: Role,
    name: str,
    tenant: str | None,
    by: str,
    groups: Sequence[str] = (),
) -> Key:
    row = {"id": id, "digest": _digest(key), "name": name, "role": role, "tenant": tenant, "groups": sorted({*groups})}

    def put(session: Session) -> Key:
        if session.one(SQL["put_key"], **row):
            audit.record(
                session, by, "key_created", tenant, key_id=id, role=role, **({"groups": groups} if groups else {})
            )
        return Key(**session.all(SQL["get_key"], id=id, tenant=None)[0])

    return database.transaction(put)


def find_key(database: Database, key: str) -> Key | None:
    row = database.one(SQL["find_key"], digest=_digest(key))
    return Key(**row) if row else None


def get_key(database: Database, id: str) -> Key | None:
    row = database.one(SQL["get_key"], id=id, tenant=None)
    return Key(**row) if row else None


def list_keys(database: Database, tenant: str | None, after: str, limit: int) -> list[Key]:
    return [Key(**row) for row in database.all(SQL["list_keys"], tenant=tenant, after=after, limit=limit)]


def revoke_key(database: Database, id: str, tenant: str | None, by: str) -> Key | None:
    def revoke(session: Session) -> Key | None:
        if revoked := session.one(SQL["revoke_key"], id=id, tenant=tenant):
            audit.record(session, by, "key_revoked", revoked["tenant"], key_id=id)
        row = session.one(SQL["get_key"], id=id, tenant=tenant)
        return Key(**row) if row else None

    return database.transaction(revoke)


def _digest(key: str) -> bytes:
    # A generated key has 256 random bits, so a fast hash is enough.
    return hashlib.sha256(key.encode(errors="replace")).digest()
