"""Let a run that does Outlast's own work use an agent of ours, on the model and the bounds of the user's."""

from dataclasses import replace
from typing import Any

from pydantic_ai import Agent

from outlast.bridge.members import model_selection
from outlast.loop.limits import Bounds
from outlast.loop.profile import Profile
from outlast.loop.step import Step


def stand_in(step: Step, model: Any, **options: Any) -> None:
    """It has none of the user's tools, policies or features. Call it before anything reads `step.opening`."""
    theirs = step.definition
    model, step.model = step.harness.models.get(model, model) if isinstance(model, str) else model or step.model, None
    selection = model_selection(theirs.agent, model)
    agent = Agent(name=theirs.agent.name, defer_model_check=True, **selection, **options)
    deps = theirs.deps if selection["capabilities"] else None  # only the user's choice of a model can need them
    profile = Profile(**{name: getattr(theirs.profile, name) for name in Bounds.model_fields})
    step.definition = replace(theirs, agent=agent, profile=profile, policies=(), deps=deps)
