"""The loop's own keywords of `harness.add`. Each feature declares more."""

from typing import Annotated, Literal, TypeVar

from pydantic import BeforeValidator, Field

from outlast.loop.limits import Bounds, Limits, Options, Seconds
from outlast.loop.names import PLAIN, Label

# `True` is the feature with its defaults.
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)

FeatureOptions = TypeVar("FeatureOptions", bound=Options)


class ModelRecovery(Options):
    max_attempts: Annotated[int, Field(ge=1, le=100)] = 5
    initial_delay: Seconds = 1
    max_delay: Seconds = 30
    continuation_prompt: str = Field("Your last reply was cut off. Give the whole of it again.", min_length=1)


class LoopProfile(Bounds):
    allow_system: bool = False
    allow_history: bool = False
    tool_recovery: Literal["never", "declared", "always"] = "never"
    allow_run_override: bool = False
    deferred_tools_supported: bool = True
    toolset_instructions: bool = True
    session_header: bool = True
    prompt_cache_key: bool = True
    guidance: dict[str, str] = {}
    model_recovery: Annotated[ModelRecovery | None, Switch] = None
    route: Label | None = None
    tenant: str | None = Field(None, pattern=PLAIN)


def limits_of(profile: LoopProfile) -> Limits:
    """Not a property, which `Preset` would inherit and make public."""
    attempts = {"model_attempts": profile.model_recovery.max_attempts} if profile.model_recovery else {}
    return Limits.model_validate({name: getattr(profile, name) for name in Bounds.model_fields} | attempts)
