"""Under `strict_deps` a lost change fails the run, once the step that made it is recorded. Pure."""

from outlast.engine.workflow import End, Event
from outlast.loop.flow import Decide, Transition
from outlast.loop.state import State


def with_strict_deps(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state and event.type == "deps_changed" and "code" in event.data:
            return state, [End("failed", "failed", event.sequence)]
        return inner(state, event)

    return decide
