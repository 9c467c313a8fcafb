"""Replies about a kind's policies and overlays."""

from datetime import datetime
from typing import Any

from pydantic import Field

from outlast.wire import AuditEntry, Page
from outlast.wire.model import Model


class Policy(Model):
    kind: str
    revision: int
    policy: dict[str, Any]
    history: list[AuditEntry] = Field(description="The newest 50 changes.")


class Profile(Model):
    kind: str
    active: str | None = Field(description="Null for the bare profile.")
    previous: str | None
    moves: int
    history: list[AuditEntry] = Field(description="The newest 50 moves and refusals.")


class VersionSummary(Model):
    version: str
    at: datetime
    author: str = Field(description="A key's id, `refine:<run>` or `auto:<run>`.")
    digest: str
    active: bool
    awaiting_run_id: str | None = Field(description="The refine run that waits for an operator to decide on it.")
    held_for: str | None = Field(description="Why that run did not adopt it by itself.")


class Version(VersionSummary):
    overlay: dict[str, Any]


class OverlayDiff(Model):
    before: str | None
    after: str | None
    changes: dict[str, dict[str, Any]] = Field(description="By part, its values `from` and `to`.")


class KindPage(Page):
    kinds: list[str]


class VersionPage(Page):
    versions: list[VersionSummary]
