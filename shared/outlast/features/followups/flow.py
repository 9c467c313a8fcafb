"""A plain run that has booked a follow-up waits for it, instead of ending. An op's is its agent's to wait for."""

from dataclasses import replace

from outlast.engine.workflow import Command, Event, Record, SetTimer
from outlast.features.agents import AgentFacts
from outlast.features.followups import FollowupFacts
from outlast.loop.flow import Decide, Transition, end_of, next_turn
from outlast.loop.state import State


def with_followups(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state and event.type == "followup_due":
            is_awake = FollowupFacts.of(state.facts).timer == "awake"
            return (state.noting(FollowupFacts(timer="due")), []) if is_awake else _follow_up(state)
        state, commands = inner(state, event)
        facts, end = FollowupFacts.of(state.facts), end_of(commands)
        if event.type == "steered" and facts.timer == "asleep":
            return _next_segment(state.noting(FollowupFacts(timer="awake", woken=facts.woken + 1)))
        if not (end and end.status == "completed" and facts.booking) or AgentFacts.of(state.facts).op:
            return state, commands
        if facts.timer == "due":
            state, more = _follow_up(state)
            return state, commands[:-1] + more
        booked: list[Command] = [
            Record("followup_booked", {"delay": facts.booking}),
            SetTimer("followup_due", facts.booking),
        ]
        return state.noting(FollowupFacts(timer="asleep")), [*commands[:-1], *([] if facts.timer else booked)]

    return decide


def _follow_up(state: State) -> Transition:
    facts = FollowupFacts(booking=None, timer=None, chain=FollowupFacts.of(state.facts).chain + 1)
    return _next_segment(replace(state.noting(facts), prepared=False))


def _next_segment(state: State) -> Transition:
    """Time has passed, so the same call is a poll and not a loop. `max_chain` bounds those."""
    return next_turn(replace(state, free_rounds=state.rounds, recent=()))
