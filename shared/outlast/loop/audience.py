"""Who is told of what: the operator's webhook of the types that it asks for, and an event bus of all."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, get_args

EventType: TypeAlias = Literal[
    "approval.requested",
    "result.requested",
    "run.completed",
    "run.stopped",
    "run.failed",
    "run.cancelled",
    "agent.parked",
]
APPROVAL_REQUESTED = "approval.requested"


@dataclass(frozen=True)
class Audience:
    webhook_events: frozenset[str] = frozenset([APPROVAL_REQUESTED])
    event_bus: str | None = None

    @classmethod
    def of(cls, webhook_events: Iterable[str] | None, event_bus: str | None, *, has_webhook: bool = True) -> Self:
        if webhook_events is None:
            return cls(event_bus=event_bus)
        if not has_webhook:
            raise ValueError("`webhook_events` needs a webhook's URL")
        types = frozenset([webhook_events] if isinstance(webhook_events, str) else webhook_events)
        if unknown := types - {*get_args(EventType)}:
            raise ValueError(f"{min(unknown)!r} is not one of the events {', '.join(get_args(EventType))}")
        return cls(types, event_bus)
