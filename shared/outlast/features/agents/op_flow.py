"""An op notes its steers, so that its agent learns which messages a request has carried."""

from outlast.engine.workflow import Event
from outlast.features.agents import AgentFacts
from outlast.loop.flow import Decide, Transition
from outlast.loop.state import State


def with_steer_ids(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        state, commands = inner(state, event)
        if event.type == "steered" and (facts := AgentFacts.of(state.facts)).op:
            state = state.noting(AgentFacts(steer_ids=[*facts.steer_ids, event.data["id"]]))
        return state, commands

    return decide
