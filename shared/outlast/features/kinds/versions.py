"""A kind's stored overlays, and the one that is active."""

from dataclasses import dataclass

from outlast.engine import audit
from outlast.engine.core import Engine
from outlast.engine.database import Row, Session
from outlast.engine.keyring import DEPLOYMENT
from outlast.features.kinds.overlay import Overlay
from outlast.features.kinds.policies import SQL, RefinePolicy
from outlast.loop.manifest import Manifest


@dataclass(frozen=True)
class Active:
    version: str | None  # None is the bare profile
    overlay: Overlay
    moves: int


def name_of(version: int | None) -> str | None:
    return f"v{version}" if version else None


def overlay_in(engine: Engine, row: Row) -> Overlay:
    return Overlay.read(engine.codec.decode(DEPLOYMENT, row["payload"]))


def active(engine: Engine, kind: str) -> Active:
    row = engine.database.one(SQL["active_overlay"], kind=kind) or {"version": None, "moves": 0}
    return Active(name_of(row["version"]), overlay_in(engine, row) if row["version"] else Overlay(), row["moves"])


def check(engine: Engine, deployed: Manifest, kind: str, overlay: Overlay) -> None:
    """Against the profile and the ceilings as they are now."""
    overlay.check(deployed.kinds[kind], deployed.routes, RefinePolicy.of_kind(engine.database, kind)[0].ceilings)


def as_stored(engine: Engine, overlay: Overlay) -> Row:
    """For `store`. It may have to fetch a key, so it comes before the kind's lock."""
    return {"digest": overlay.digest, "payload": engine.codec.encode(DEPLOYMENT, overlay.parts, inline=True)}


def store(session: Session, kind: str, stored: Row, author: str, held_for: str | None = None) -> Row:
    """Under the kind's lock. The same author's repeat gives the same version."""
    found = session.one(SQL["find_overlay"], kind=kind, authors=[author], digest=stored["digest"])
    return found or session.all(SQL["insert_overlay"], kind=kind, author=author, held_for=held_for, **stored)[0]


def move(session: Session, locked: Row, version: int | None, by: str, action: str) -> None:
    session.all(SQL["move"], kind=locked["kind"], version=version)
    versions = {"from": name_of(locked["active"]), "to": name_of(version)}
    audit.record(session, by, action, None, kind=locked["kind"], **versions)
