"""Hints that route a thread's requests to where its prompt is cached."""

import re
from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai import ModelSettings
from pydantic_ai.models import Model

from outlast.bridge.members import members

_SESSION_HEADERS = ("x-session-id", "x-session-affinity")  # OpenRouter reads the first, Fireworks the second
_CACHE_KEY = "openai_prompt_cache_key"
_GPT = re.compile(r"\bgpt-(?!oss)", re.IGNORECASE)  # the open models' hosts may refuse a field they do not know


def affinity_settings(
    model: Model, settings: ModelSettings, thread_key: str, *, session_header: bool, prompt_cache_key: bool
) -> ModelSettings:
    """The members of a fallback share a request's settings, so a hint is added only if it suits them all."""
    hinted: dict[str, Any] = {**settings}
    leaves = [(leaf, {**(leaf.settings or {}), **settings}) for leaf in members(model)]
    is_remote = any(leaf.base_url for leaf, _ in leaves)
    if session_header and is_remote and all(_takes_session_header(leaf, given) for leaf, given in leaves):
        # A request's headers replace the model's own, so those must be sent along.
        headers, *others = (cast(dict[str, str], given.get("extra_headers") or {}) for _, given in leaves)
        if all(other == headers for other in others):
            hinted["extra_headers"] = headers | dict.fromkeys(_SESSION_HEADERS, thread_key)
    if prompt_cache_key:
        readers = [(leaf, given) for leaf, given in leaves if _reads_openai_settings(leaf)]
        if readers and all(_takes_cache_key(leaf, given) for leaf, given in readers):
            hinted[_CACHE_KEY] = thread_key[:64]  # OpenAI's limit
    return cast(ModelSettings, hinted)


def without_hints(settings: Mapping[str, Any]) -> dict[str, Any]:
    headers = {
        name: value for name, value in (settings.get("extra_headers") or {}).items() if name not in _SESSION_HEADERS
    }
    return {**settings, "extra_headers": headers, _CACHE_KEY: None}


def _takes_session_header(model: Model, settings: Mapping[str, Any]) -> bool:
    # Threads share a WebSocket only while their headers are the same.
    if "extra_headers" in model.unsupported_settings or settings.get("openai_transport") == "websocket":
        return False
    of_client = getattr(getattr(model, "client", None), "default_headers", ())
    return all(name.lower() not in _SESSION_HEADERS for name in (*of_client, *(settings.get("extra_headers") or ())))


def _takes_cache_key(model: Model, settings: Mapping[str, Any]) -> bool:
    # The Codex model derives a key that matches its own session headers.
    return _CACHE_KEY not in settings and model.system != "openai-codex" and bool(_GPT.search(model.model_name))


def _reads_openai_settings(model: Model) -> bool:
    """By name, because the OpenAI SDK may not be installed and is slow to import."""
    return any(cls.__name__ in ("OpenAIChatModel", "OpenAIResponsesModel") for cls in type(model).__mro__)
