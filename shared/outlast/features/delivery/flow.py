"""Start a delivery at a segment's end, and try it until it is taken. Pure."""

from pydantic import TypeAdapter

from outlast.engine.workflow import Command, End, Event, Hook, StartActivity, StartChild, Workflow
from outlast.features.agents import AgentFacts
from outlast.features.delivery import DeliveryFacts
from outlast.features.followups import FollowupFacts
from outlast.features.sampling import SamplingFacts
from outlast.features.spend import SpendFacts
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, end_of, pause_after
from outlast.loop.state import State

_RELEASE = Hook("release_notice", {})


def with_delivery(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state and DeliveryFacts.of(state.facts).last_turn and SamplingFacts.of(state.facts).checking:
            state = state.noting(DeliveryFacts(last_turn=None))  # format 1 noted an unchecked answer's turn too
        state, commands = inner(state, event)
        if not DeliveryFacts.of(state.facts).delivers:
            return state, commands
        if "reply_at" in event.data:
            state = state.noting(DeliveryFacts(last_turn=None if "unchecked" in event.data else event.sequence))
        if not (end := end_of(commands)):
            return state, commands
        return state.noting(DeliveryFacts(last_turn=None)), [*commands[:-1], *_delivery(state, end), end]

    return decide


def _delivery(state: State, end: End) -> list[Command]:
    facts, is_an_op, completed = DeliveryFacts.of(state.facts), AgentFacts.of(state.facts).op, end.status == "completed"
    quiet = facts.silent if completed else end.status != "stopped" or end.stop == "skipped"
    is_parked = is_an_op and end.stop == "budget_exceeded" and SpendFacts.of(state.facts).parked_until
    runs_again = is_parked and not (state.turns and AgentFacts.of(state.facts).cause == "tick")
    followups = FollowupFacts.of(state.facts)
    segment = 1 if is_an_op else followups.chain + followups.woken + 1
    what = {"segment": segment, "stop": end.stop, "event": end.result if completed else facts.last_turn}
    return [] if quiet or runs_again else [StartChild(f"v{segment}", DELIVERY.name, what, detached=True)]


def _decide_delivery(state: dict[str, int] | None, event: Event) -> tuple[dict[str, int], list[Command]]:
    """A run of its own, so that a receiver that is down holds up no run and no inbox."""
    if state is None:
        return {"failures": 0}, [_attempt(0, 0)]
    if event.type == "delivered":
        return state, [_RELEASE, End("completed", "completed")]
    if event.type not in ("delivery_failed", "task_abandoned"):
        return state, []
    failures = state["failures"] + 1
    pause = pause_after(failures, event.data)
    return {"failures": failures}, [_attempt(failures, pause)] if pause else [_RELEASE, End("failed", "failed")]


def _attempt(failures: int, delay: float) -> StartActivity:
    return StartActivity(f"deliver:{failures}", "deliver", "tool", TOOL_ATTEMPTS, delay=delay)


DELIVERY = Workflow("delivery", TypeAdapter(dict[str, int]), _decide_delivery)
