"""Send a run's mandate along with a call to an MCP server."""

from typing import Any

from outlast.loop.context import current_call

META_KEY = "outlast/mandate"


async def send_mandate(context: Any, call_tool: Any, name: str, arguments: dict[str, Any]) -> Any:
    """For `MCPToolset(..., process_tool_call=send_mandate)`."""
    mandate = current_call().mandate
    return await call_tool(name, arguments, metadata={META_KEY: mandate} if mandate else None)
