"""Carry what some of pydantic-ai-harness's capabilities keep for a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

from outlast.bridge.capability_state import carried_in
from outlast.engine.workflow import Json


@dataclass
class CarryCapabilities(AbstractCapability[Any]):
    stored: Mapping[str, Json]
    left: dict[str, Json] = field(default_factory=dict)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # it reads their state before they clear it

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        carried = carried_in(ctx.root_capability)
        for name, (capability, how) in carried.items():
            if name in self.stored:
                how.restore(capability, ctx, self.stored[name])
        try:
            return await handler()
        finally:
            self.left |= {name: how.save(capability, ctx) for name, (capability, how) in carried.items()}
