"""The models that really send requests, inside an agent, a fallback or a wrapper."""

from collections.abc import Iterator
from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ResolveModelId, SelectModel
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel


def members(model: Model) -> Iterator[Model]:
    if isinstance(model, FallbackModel):
        for member in model.models:
            yield from members(member)
    elif isinstance(model, WrapperModel):
        yield from members(model.wrapped)
    else:
        yield model


def model_selection(agent: AbstractAgent[Any, Any], model: Any) -> dict[str, Any]:
    """Keywords for another `Agent` to use `model`, or else this one's. A name means what it means to this one."""
    theirs = agent.root_capability

    async def resolve(context: Any, name: str) -> Model | None:
        return await theirs.resolve_model_id(context, model_id=name)

    selected = theirs.get_model()
    capabilities: list[Any] = [ResolveModelId(resolve)] if theirs.has_resolve_model_id else []
    if model is None and callable(selected):
        return {"model": agent.model, "capabilities": [*capabilities, SelectModel(selected)]}
    return {"model": model or selected or agent.model, "capabilities": capabilities}
