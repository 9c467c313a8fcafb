"""See every tool that any agent executes, and every `agent.run`. No capability sees those of an agent inside a tool."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tool_manager import ToolManager


def around_every_tool(around: Callable[[str | None, ToolCallPart], AbstractContextManager[None]]) -> None:
    """It is given the id of the agent's run, and the call."""
    original = ToolManager.execute_tool_call

    @wraps(original)
    async def execute_tool_call(self: ToolManager[Any], validated: Any, **options: Any) -> Any:
        with around(validated.ctx.run_id, validated.call):
            return await original(self, validated, **options)

    ToolManager.execute_tool_call = execute_tool_call  # type: ignore[method-assign]


def in_place_of_every_run(run: Callable[..., Awaitable[Any]], when: Callable[[], object]) -> None:
    """It is given Pydantic AI's own method, and then that one's arguments."""
    original = AbstractAgent.run

    @wraps(original)
    async def replaced(self: AbstractAgent[Any, Any], user_prompt: Any = None, **options: Any) -> Any:
        infers, options["infer_name"] = options.get("infer_name", True), False  # it would look in this frame
        if when():
            return await run(original, self, user_prompt, **options)
        if infers and self.name is None:
            self._infer_name(inspect.currentframe())
        return await original(self, user_prompt, **options)

    AbstractAgent.run = replaced  # type: ignore[method-assign]
