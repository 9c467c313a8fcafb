"""`SelfHealing`: rewrite a history that a provider refuses, by rules that the user can add to."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RetryModelRequest, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback, WrapModelRequestHandler
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestContext

from outlast.bridge import repairs


@dataclass(frozen=True)
class Repair:
    """When `matches(error)`, the history becomes `repair(messages)`.

    `repair` is called more than once, and must build new messages and parts rather than change those it is given.
    """

    matches: Callable[[Exception], bool]
    repair: Callable[[list[ModelMessage]], list[ModelMessage]]


# Those chosen for the request in flight. The capability itself is shared by every run.
_CHOSEN: ContextVar[list[Repair]] = ContextVar("chosen_repairs")


@dataclass
class SelfHealing(AbstractCapability[Any]):
    """Resend a request once, without the images, provider ids or thinking for which it was refused."""

    repairs: Sequence[Repair] = ()  # in addition to the built-in ones

    @classmethod
    def from_spec(cls) -> "SelfHealing":
        return cls()  # a spec cannot hold functions

    def get_ordering(self) -> CapabilityOrdering:
        # The innermost capability sees an error first, so a model is healed before it is given up on.
        return CapabilityOrdering(position="innermost", wrapped_by=[ModelFallback])

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        token = _CHOSEN.set([])
        try:
            response = await handler(request_context)
            if chosen := _CHOSEN.get():  # only now, so that a repair that does not help loses nothing
                ctx.messages[:] = _repaired(ctx.messages, chosen)
            return response
        finally:
            _CHOSEN.reset(token)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        # Each attempt starts again from the messages of the first.
        request_context.messages = _repaired(request_context.messages, _CHOSEN.get())
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """Pydantic AI does not call this once a stream has begun."""
        if not (chosen := _CHOSEN.get()):
            matching = [rule for rule in (*_BUILT_IN, *self.repairs) if _matches(rule, error)]
            if _repaired(request_context.messages, matching) != request_context.messages:
                chosen += matching
                raise RetryModelRequest
        raise error


def _matches(rule: Repair, error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):  # every member of a fallback failed
        return any(_matches(rule, member) for member in error.exceptions)
    return rule.matches(error)


def _repaired(messages: list[ModelMessage], rules: Sequence[Repair]) -> list[ModelMessage]:
    for rule in rules:
        messages = rule.repair(list(messages))
    return messages


_BUILT_IN = (
    Repair(repairs.is_too_large, repairs.without_images),
    Repair(repairs.has_stale_provider_state, repairs.without_provider_state),
    Repair(repairs.has_stale_thinking, repairs.without_thinking),
)
