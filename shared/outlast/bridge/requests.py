"""Shape each model request: our settings, the mends to its history, the size cap, and one HTTP request per attempt."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic_ai import ModelResponse, ModelSettings, RetryModelRequest, RunContext
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.native_tools import AbstractNativeTool

from outlast.bridge.affinity import affinity_settings
from outlast.bridge.integrity import without_stray_results
from outlast.bridge.members import members
from outlast.bridge.mending import Mender
from outlast.bridge.messages import Json
from outlast.bridge.opening import Gate
from outlast.bridge.repairs import is_filtered
from outlast.bridge.warm import WarmMessages

IN_MODEL_STEP = ContextVar("in_model_step", default=False)


class Halt(Exception):
    """Ends a model step with this event, and no request. The agent's `on_run_error` does not see it."""

    def __init__(self, type: str, data: Json) -> None:
        super().__init__(type)
        self.type, self.data = type, data


def stop(reason: str) -> Halt:
    return Halt("bound_reached", {"stop": reason})


@dataclass
class RequestGate(Gate):
    warm: WarmMessages = field(default_factory=WarmMessages)
    temperature: float | None = None
    seed: int | None = None
    max_output_tokens: int | None = None
    max_request_bytes: int = 0
    thread_key: str = ""
    session_header: bool = False
    prompt_cache_key: bool = False
    request_bytes: int = 0  # of the last request
    may_offer: Callable[[AbstractNativeTool], Awaitable[bool]] | None = None
    withheld: list[str] = field(default_factory=list)  # of the tools that the provider runs
    mender: Mender = field(default_factory=Mender)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        request_context.messages = without_stray_results(self.mender.to_send(request_context.messages))
        if self.max_request_bytes:
            self.request_bytes = self.warm.size(request_context.messages)
            if self.request_bytes > self.max_request_bytes:
                raise stop("transcript_full")
        if self.may_offer and (native := (parameters := request_context.model_request_parameters).native_tools):
            self.withheld = [tool.unique_id for tool in native if not await self.may_offer(tool)]
            offered = [tool for tool in native if tool.unique_id not in self.withheld]
            request_context.model_request_parameters = replace(parameters, native_tools=offered)
        request_context.model_settings = self._settings(request_context.model, request_context.model_settings)
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        raise RetryModelRequest if self.mender.has_another_try(error) else error

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if is_filtered(response) and self.mender.has_another_try(None):
            raise RetryModelRequest
        self.mender.note_in(response)
        return response

    def _settings(self, model: Model, given: ModelSettings | None) -> ModelSettings:
        settings = ModelSettings(**given or {})
        effective = {**(model.settings or {}), **settings}
        if self.temperature is not None and "temperature" not in effective:
            settings["temperature"] = self.temperature
        takes_a_seed = all("seed" not in member.unsupported_settings for member in members(model))
        if self.seed is not None and takes_a_seed and "seed" not in effective:
            settings["seed"] = self.seed
        if cap := self.max_output_tokens:
            own = settings.get("max_tokens") or (model.settings or {}).get("max_tokens")
            settings["max_tokens"] = min(cap, own or cap)
        # An SDK's retries would multiply ours, and hold the worker while they wait.
        for member in members(model):
            if "max_retries" not in member.unsupported_settings:
                settings["max_retries"] = 0
            elif events := getattr(getattr(getattr(member, "client", None), "meta", None), "events", None):
                events.register_first("needs-retry.bedrock-runtime", _veto_retry, unique_id="outlast")
        return affinity_settings(
            model, settings, self.thread_key, session_header=self.session_header, prompt_cache_key=self.prompt_cache_key
        )


def _veto_retry(**_: object) -> Literal[False] | None:
    """botocore takes the first answer that is not None. The client's other users keep their retries."""
    return False if IN_MODEL_STEP.get() else None
