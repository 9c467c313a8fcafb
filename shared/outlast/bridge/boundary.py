"""See every request that any model sends during a step.

A capability sees neither a fallback's members nor an agent that a tool runs, and both spend money. So the two
methods that send are wrapped on each model class. Outside a step the wrappers only pass the call on.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeAlias

from pydantic_ai import ModelSettings
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models._continuation import merge_mode, resumed_response

from outlast.bridge.cut_streams import refuse_if_cut


@dataclass
class Exchange:
    """An interceptor that sets `response` on the way in keeps the request from being sent."""

    model: Model
    messages: list[ModelMessage]
    settings: ModelSettings | None
    parameters: ModelRequestParameters
    reply_cap: int | None = None
    sent: bool = False
    response: ModelResponse | None = None

    @property
    def merged_settings(self) -> dict[str, Any]:
        return {**(self.model.settings or {}), **(self.settings or {})}

    @property
    def polled(self) -> str | None:
        """The id of the suspended response that this only fetches again, as in OpenAI's background mode."""
        if not (earlier := resumed_response(self.messages)):
            return None
        if self.response:
            return earlier.provider_response_id if merge_mode(earlier, self.response) == "replace-same-id" else None
        return None if self.model.continuation_delay(earlier) is None else earlier.provider_response_id

    def send(self) -> tuple[Model, list[ModelMessage], Any, ModelRequestParameters]:
        self.sent = True
        settings = {**(self.settings or {}), "max_tokens": self.reply_cap} if self.reply_cap else self.settings
        return self.model, self.messages, settings, self.parameters


Interceptor: TypeAlias = Callable[[Exchange], AbstractAsyncContextManager[None]]
INTERCEPTORS: ContextVar[Sequence[Interceptor]] = ContextVar("outlast_interceptors", default=())


@contextmanager
def _unwatched() -> Iterator[None]:
    """A model may call `super()`, or hand the request to another. That is still one request."""
    token = INTERCEPTORS.set(())
    try:
        yield
    finally:
        INTERCEPTORS.reset(token)


async def _intercept(stack: AsyncExitStack, exchange: Exchange) -> Exchange:
    for interceptor in INTERCEPTORS.get():
        await stack.enter_async_context(interceptor(exchange))
    return exchange


def _is_watched(model: Model) -> bool:
    return bool(INTERCEPTORS.get()) and model._answers_requests_itself


def _exchange(model: Model, messages: Any, model_settings: Any, model_request_parameters: Any) -> Exchange:
    return Exchange(model, messages, model_settings, model_request_parameters)


def _wrap_request(original: Any) -> Any:
    async def request(self: Model, *args: Any, **kwargs: Any) -> Any:
        if not _is_watched(self):
            return await original(self, *args, **kwargs)
        async with AsyncExitStack() as stack:
            exchange = await _intercept(stack, _exchange(self, *args, **kwargs))
            if not exchange.response:
                with _unwatched():
                    exchange.response = await original(*exchange.send())
        return exchange.response

    return request


def _wrap_stream(original: Any) -> Any:
    @asynccontextmanager
    async def request_stream(self: Model, *args: Any, **kwargs: Any) -> AsyncIterator[StreamedResponse]:
        async with AsyncExitStack() as stack:
            if not _is_watched(self):
                yield await stack.enter_async_context(original(self, *args, **kwargs))
                return
            context = args[3] if len(args) > 3 else kwargs.pop("run_context", None)
            exchange = await _intercept(stack, _exchange(self, *args[:3], **kwargs))
            if exchange.response:
                yield CompletedStreamedResponse(
                    exchange.response, model_request_parameters=exchange.parameters, replay_events=True
                )
                return
            with _unwatched():
                stream = await stack.enter_async_context(original(*exchange.send(), context))
            refuse_if_cut(stream)
            try:
                yield stream
            finally:
                exchange.response = stream.get()

    return request_stream


def _watch(kind: type[Model]) -> None:
    for name, wrap in (("request", _wrap_request), ("request_stream", _wrap_stream)):
        method = getattr(kind, name)
        if method is not getattr(Model, name) and not hasattr(method, "_outlast_watched"):
            wrapper: Any = wraps(method)(wrap(method))
            wrapper._outlast_watched = True
            setattr(kind, name, wrapper)
    for subclass in kind.__subclasses__():
        _watch(subclass)


def _watch_every_model_class() -> None:
    """Later ones too: a provider's module may first be imported inside a tool."""
    set_up = vars(Model)["__init_subclass__"].__func__

    def set_up_and_watch(kind: type[Model], /, **options: Any) -> None:
        set_up(kind, **options)
        _watch(kind)

    Model.__init_subclass__ = classmethod(set_up_and_watch)  # type: ignore[assignment]
    _watch(Model)  # type: ignore[type-abstract]


_watch_every_model_class()
