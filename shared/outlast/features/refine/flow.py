"""An evaluation's replayed calls count toward `max_total_tokens` as they did, though nothing is spent on them. Pure."""

from outlast.engine.workflow import Event
from outlast.loop.flow import Decide, Transition
from outlast.loop.state import State
from outlast.loop.stored import LoopFacts


def with_replayed_tokens(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state and (tokens := event.data.get("replayed_tokens")):
            state = state.noting(LoopFacts(tokens_before=LoopFacts.of(state.facts).tokens_before + tokens))
        return inner(state, event)

    return decide
