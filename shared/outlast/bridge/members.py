"""The models that really send requests, inside a fallback or a wrapper."""

from collections.abc import Iterator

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
