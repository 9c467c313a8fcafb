"""Run a stock Pydantic AI agent as a durable workflow.

The names here and in `outlast.testing` are the public ones. They load on first use,
so that the api and workflow functions never import Pydantic AI.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from outlast.bridge.support import blaming_an_untested_version

if TYPE_CHECKING:
    from outlast.bridge.healing import Repair, SelfHealing
    from outlast.client import Client
    from outlast.client.asynchronous import AsyncClient
    from outlast.client.connection import ApiError
    from outlast.features.delivery import Delivery
    from outlast.features.deps import Carried
    from outlast.features.durable.calls import sleep, step, wait_for
    from outlast.features.durable.steps import StepFailed
    from outlast.features.mesh.mcp import send_mandate
    from outlast.features.sampling.scorers import Attempt, ExactMatch, JsonSchema, Judge
    from outlast.harness import Harness
    from outlast.local.in_process import temporary_deployment
    from outlast.loop.context import RetryLater, RunInfo, current_call
    from outlast.loop.policy import Ask, Deny, Rules, ToolCall
    from outlast.preset import Preset
    from outlast.remote import RemoteAgent
    from outlast.wire import Approval, Event, Run, RunNotCompleted

_HOMES = {
    "ApiError": "client.connection",
    "Approval": "wire",
    "Ask": "loop.policy",
    "AsyncClient": "client.asynchronous",
    "Attempt": "features.sampling.scorers",
    "Carried": "features.deps",
    "Client": "client",
    "ExactMatch": "features.sampling.scorers",
    "JsonSchema": "features.sampling.scorers",
    "Judge": "features.sampling.scorers",
    "Delivery": "features.delivery",
    "Deny": "loop.policy",
    "Event": "wire",
    "Harness": "harness",
    "Preset": "preset",
    "RemoteAgent": "remote",
    "Repair": "bridge.healing",
    "SelfHealing": "bridge.healing",
    "RetryLater": "loop.context",
    "Rules": "loop.policy",
    "Run": "wire",
    "RunInfo": "loop.context",
    "RunNotCompleted": "wire",
    "StepFailed": "features.durable.steps",
    "ToolCall": "loop.policy",
    "current_call": "loop.context",
    "send_mandate": "features.mesh.mcp",
    "sleep": "features.durable.calls",
    "step": "features.durable.calls",
    "temporary_deployment": "local.in_process",
    "wait_for": "features.durable.calls",
}
__all__ = [
    "ApiError",
    "Approval",
    "Ask",
    "AsyncClient",
    "Attempt",
    "Carried",
    "Client",
    "Delivery",
    "Deny",
    "Event",
    "ExactMatch",
    "Harness",
    "JsonSchema",
    "Judge",
    "Preset",
    "RemoteAgent",
    "Repair",
    "RetryLater",
    "Rules",
    "Run",
    "RunInfo",
    "RunNotCompleted",
    "SelfHealing",
    "StepFailed",
    "ToolCall",
    "current_call",
    "send_mandate",
    "sleep",
    "step",
    "temporary_deployment",
    "wait_for",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'outlast' has no attribute {name!r}")
        with blaming_an_untested_version():
            return getattr(import_module(f"outlast.{_HOMES[name]}"), name)
