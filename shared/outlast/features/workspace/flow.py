"""A plain run's end discards all its snapshots but the last. An op's are its agent's to discard."""

from outlast.engine.workflow import Event, Hook
from outlast.features.agents import AgentFacts
from outlast.features.workspace import WorkspaceFacts
from outlast.loop.flow import Decide, Transition, end_of
from outlast.loop.state import State


def with_workspace(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        state, commands = inner(state, event)
        if (
            end_of(commands)
            and (last := WorkspaceFacts.of(state.facts).workspace)
            and not AgentFacts.of(state.facts).op
        ):
            commands.insert(-1, Hook("discard", {"place": last["place"], "but": last["digest"]}))
        return state, commands

    return decide
