"""A run's result, made from what was recorded of it."""

from typing import Any

from pydantic_ai import AgentRunResult

from outlast import typed


def result_with(output: object, **recorded: Any) -> AgentRunResult[Any]:
    """`recorded` is what Pydantic AI serializes of one, such as `messages` and `usage`."""
    result: AgentRunResult[Any] = typed.adapter(AgentRunResult[Any]).validate_python([recorded | {"output": None}])[0]
    result.output = output
    return result
