"""A step that finds a stop in force above its run says so itself, since the mail may be behind it in the queue."""

from outlast.engine.worker import Claim, Outcome


def interruption(claim: Claim) -> list[Outcome]:
    return [Outcome("interrupt_requested", {"paused": True} if claim.stop == "paused" else {})] if claim.stop else []
