"""What follows a segment's end: its delivery, and perhaps a follow-up. Pure, like the flow that it wraps."""

from dataclasses import replace

from pydantic import TypeAdapter

from outlast.engine.workflow import Command, End, Event, Hook, Record, SetTimer, StartActivity, StartChild, Workflow
from outlast.loop.flow import NOTIFY_PAUSES, TOOL_ATTEMPTS, Decide, Transition, end_of, next_turn
from outlast.loop.state import State


def with_segments(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state and event.type == "followup_due":
            facts = {"booking": None, "chain": state.facts.get("chain", 0) + 1}
            return next_turn(replace(state.noting(**facts), prepared=False, free_rounds=state.rounds))
        state, commands = inner(state, event)
        if event.type == "steered" and "op" in state.facts:
            state = state.noting(steer_ids=[*state.facts.get("steer_ids", ()), event.data["id"]])
        if "reply_at" in event.data and state.facts.get("delivers"):
            state = state.noting(last_turn=event.sequence)
        return _segment_ended(state, commands[:-1], end) if (end := end_of(commands)) else (state, commands)

    return decide


def _segment_ended(state: State, commands: list[Command], end: End) -> Transition:
    facts, completed = state.facts, end.status == "completed"
    segment = 1 if "op" in facts else facts.get("chain", 0) + 1
    quiet = facts.get("silent") if completed else end.status != "stopped" or end.stop == "skipped"
    runs_again = "op" in facts and facts.get("parked_until") and not state.rounds
    if facts.get("delivers") and not (quiet or runs_again):
        what = {"segment": segment, "stop": end.stop, "event": end.result if completed else facts.get("last_turn")}
        commands.append(StartChild(f"v{segment}", DELIVERY.name, what, detached=True))
    if "op" in facts:  # its agent does the rest
        return state, [*commands, end]
    if completed and (delay := facts.get("booking")):
        commands += [Record("followup_booked", {"delay": delay}), SetTimer("followup_due", delay)]
        return state.noting(last_turn=None), commands
    if workspace := facts.get("workspace"):
        commands.append(Hook("discard", {"place": workspace["place"], "but": workspace["digest"]}))
    return state, [*commands, end]


def _decide_delivery(state: dict[str, int] | None, event: Event) -> tuple[dict[str, int], list[Command]]:
    """A run of its own, so that a receiver that is down holds up no run and no inbox."""
    if state is None:
        failures = 0
    elif event.type in ("delivery_failed", "task_abandoned"):
        failures = state["failures"] + 1
    else:
        return state, [End("completed", "completed")] if event.type == "delivered" else []
    if failures > len(NOTIFY_PAUSES):
        return {"failures": failures}, [End("failed", "failed")]
    delay = NOTIFY_PAUSES[failures - 1] if failures else 0
    return {"failures": failures}, [StartActivity(f"deliver:{failures}", "deliver", "tool", TOOL_ATTEMPTS, delay=delay)]


DELIVERY = Workflow("delivery", TypeAdapter(dict[str, int]), _decide_delivery)
