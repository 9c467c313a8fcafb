"""A step that finds a stop in force above its run says so itself, since the mail may be behind it in the queue."""

from outlast.engine.worker import Outcome


def interruption(stop: str | None) -> list[Outcome]:
    return [Outcome("interrupt_requested", {"paused": True} if stop == "paused" else {})] if stop else []
