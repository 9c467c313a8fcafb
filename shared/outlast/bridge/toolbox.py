"""The tools that a run offers: the agent's own, less and plus what Outlast makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    CombinedToolset,
    ExternalToolset,
    FunctionToolset,
    RunContext,
    Tool,
    ToolDefinition,
    WrapperToolset,
)

from outlast.bridge.messages import Json


@dataclass
class Toolbox:
    built_in: list[Tool[Any]] = field(default_factory=list)
    reserved: set[str] = field(default_factory=set)  # our tools' names, offered or not; the agent's are hidden
    guidance: Mapping[str, str] = field(default_factory=dict)
    client_tools: Sequence[Json] | None = None  # in place of the agent's own
    can_defer: bool = True
    with_instructions: bool = True
    only: set[str] | None = None
    always: Sequence[str] = ()  # of ours, whatever `only` says

    def allows(self, name: str) -> bool:
        return self.only is None or name in self.only or name in self.always

    def may_defer(self, name: str) -> bool:
        return self.can_defer or any(tool.name == name for tool in self.built_in)

    def prepare(self, tools: list[ToolDefinition]) -> list[ToolDefinition]:
        keeps_client_tools = self.can_defer and self.client_tools is None
        return [
            replace(tool, description=self.guidance[tool.name]) if tool.name in self.guidance else tool
            for tool in tools
            if tool.name not in self.reserved
            and self.allows(tool.name)
            and (keeps_client_tools or tool.kind != "external")
        ]

    def wrap(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        toolsets = [toolset if self.with_instructions else _WithoutInstructions(toolset)]
        if built_in := [tool for tool in self.built_in if self.allows(tool.name)]:
            toolsets.append(FunctionToolset(built_in))
        if self.client_tools and self.can_defer:
            offered = [ToolDefinition(**tool) for tool in self.client_tools if tool["name"] not in self.reserved]
            toolsets.append(ExternalToolset([tool for tool in offered if self.allows(tool.name)]))
        return CombinedToolset(toolsets) if len(toolsets) > 1 else toolsets[0]


class _WithoutInstructions(WrapperToolset[Any]):
    async def get_instructions(self, ctx: RunContext[Any]) -> None:
        return None
