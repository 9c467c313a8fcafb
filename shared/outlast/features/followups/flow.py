"""A plain run that has booked a follow-up waits for it, instead of ending. An op's is its agent's to wait for."""

from dataclasses import replace

from outlast.engine.workflow import Event, Record, SetTimer
from outlast.features.agents import AgentFacts
from outlast.features.followups import FollowupFacts
from outlast.loop.flow import Decide, Transition, end_of, next_turn
from outlast.loop.state import State


def with_followups(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state and event.type == "followup_due":
            state = state.noting(FollowupFacts(booking=None, chain=FollowupFacts.of(state.facts).chain + 1))
            # Time has passed, so the same call is a poll and not a loop. `max_chain` bounds those.
            return next_turn(replace(state, prepared=False, free_rounds=state.rounds, recent=()))
        state, commands = inner(state, event)
        completed = (end := end_of(commands)) and end.status == "completed"
        if completed and (delay := FollowupFacts.of(state.facts).booking) and not AgentFacts.of(state.facts).op:
            commands[-1:] = Record("followup_booked", {"delay": delay}), SetTimer("followup_due", delay)
        return state, commands

    return decide
