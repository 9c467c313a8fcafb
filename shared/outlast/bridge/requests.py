"""Shape each model request: our settings, the size cap, and one HTTP request per attempt."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_ai import ModelSettings, RunContext
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from outlast.bridge.messages import json_size
from outlast.bridge.opening import Gate
from outlast.bridge.warm import WarmMessages

IN_MODEL_STEP = ContextVar("in_model_step", default=False)


class RequestTooLarge(Exception):
    pass


@dataclass
class RequestGate(Gate):
    warm: WarmMessages = field(default_factory=WarmMessages)
    temperature: float | None = None
    max_output_tokens: int | None = None
    max_request_bytes: int = 0
    request_bytes: int = 0  # of the last request

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.max_request_bytes:
            messages = request_context.messages
            self.request_bytes = self.warm.size(messages) + json_size(getattr(messages[-1], "instructions", None))
            if self.request_bytes > self.max_request_bytes:
                raise RequestTooLarge
        request_context.model_settings = self._settings(request_context.model, request_context.model_settings)
        return request_context

    def _settings(self, model: Model, given: ModelSettings | None) -> ModelSettings:
        settings = ModelSettings(**given or {})
        effective = {**(model.settings or {}), **settings}
        if self.temperature is not None and "temperature" not in effective:
            settings["temperature"] = self.temperature
        if cap := self.max_output_tokens:
            own = settings.get("max_tokens") or (model.settings or {}).get("max_tokens")
            settings["max_tokens"] = min(cap, own or cap)
        # An SDK's retries would multiply ours, and hold the worker while they wait.
        for member in members(model):
            if "max_retries" not in member.unsupported_settings:
                settings["max_retries"] = 0
            elif events := getattr(getattr(getattr(member, "client", None), "meta", None), "events", None):
                events.register_first("needs-retry.bedrock-runtime", _veto_retry, unique_id="outlast")
        return settings


def members(model: Model) -> Iterator[Model]:
    if isinstance(model, FallbackModel):
        for member in model.models:
            yield from members(member)
    elif isinstance(model, WrapperModel):
        yield from members(model.wrapped)
    else:
        yield model


def _veto_retry(**_: object) -> Literal[False] | None:
    """botocore takes the first answer that is not None. The client's other users keep their retries."""
    return False if IN_MODEL_STEP.get() else None
