"""What Pydantic AI's UI adapters hand to an agent, and how an agent can reach the browser through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from pydantic_ai.messages import CustomEvent, ModelMessage
from pydantic_ai.ui._utils import get_ui_message_id as message_id
from pydantic_ai.ui.vercel_ai.response_types import DataChunk, ErrorChunk

from outlast.bridge.messages import Json

__all__ = ["Retraction", "Waiting", "is_an_adapters", "message_id", "visibility_in"]


def is_an_adapters(capability: object) -> bool:
    """A deployment's history has no system prompt to restore, and the adapter hides calls by itself too."""
    return type(capability).__name__ in ("_ServerSystemPromptReinjector", "_DefaultUIVisibility")


def visibility_in(capabilities: Sequence[object]) -> Json:
    found = next((each.visibility for each in capabilities if hasattr(each, "visibility")), None)
    return {"default_ui_visibility": found} if found else {}


class _ResetStep(DataChunk):
    def encode(self, sdk_version: int) -> str:
        if sdk_version >= 7:
            return '{"type":"reset-step"}'
        return DataChunk(type="data-outlast_retraction", data=None).encode(sdk_version)


@cache
def _snapshot_or_reset() -> Any:
    from ag_ui.core import MessagesSnapshotEvent

    return type("Retraction", (MessagesSnapshotEvent, _ResetStep), {})


@dataclass(kw_only=True)
class Retraction(CustomEvent, name="outlast_retraction"):
    """Takes an abandoned attempt's text off the screen.

    An agent cannot tell which adapter drives it, and each passes on only its own protocol's events. So it is both.
    """

    kept: list[ModelMessage]
    options: Json

    def to_payload(self) -> Any:
        if not find_spec("ag_ui"):
            return _ResetStep(type="data-", data=None)
        from pydantic_ai.ui.ag_ui import AGUIAdapter

        return _snapshot_or_reset()(messages=AGUIAdapter.dump_messages(self.kept, **self.options), data=None)


class _NeedsApprovals(DataChunk):
    def encode(self, sdk_version: int) -> str:
        refusal = ErrorChunk(error_text="This chat cannot ask for an approval. Its server must set `sdk_version=7`.")
        return super().encode(sdk_version) if sdk_version >= 6 else refusal.encode(sdk_version)


@dataclass(kw_only=True)
class Waiting(CustomEvent, name="outlast_waiting"):
    """The approvals that a suspended run waits for."""

    approvals: list[Json]

    def to_payload(self) -> Any:
        chunk = _NeedsApprovals if any(each["may_decide"] for each in self.approvals) else DataChunk
        return chunk(type=f"data-{self.name}", data=self.approvals)
