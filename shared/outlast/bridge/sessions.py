"""Keep an agent's MCP sessions open between the steps of a warm worker."""

import asyncio
import sys
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

from pydantic_ai.agent import AbstractAgent

from outlast.bridge.mcp_errors import keep_http_statuses
from outlast.bridge.members import toolsets_in

if TYPE_CHECKING:  # MCP is an optional extra, and slow to import
    from fastmcp import Client
    from pydantic_ai.mcp import MCPToolset

PROBE_SECONDS = 5
MAX_IDLE = 8


class Sessions:
    """It holds each toolset's client, not the toolset, so a step lists the tools afresh as on a cold worker."""

    def __init__(self) -> None:
        self._owners: dict[Client[Any], tuple[str | None, str]] = {}

    async def keep(self, agent: AbstractAgent[Any, Any], tenant: str | None, run_id: str) -> None:
        """Call it before each step. A dead session is found here, before any tool call has been sent on it."""
        keep_http_statuses()
        toolsets = _mcp_toolsets(agent)
        idle = [client for client in self._owners if client not in toolsets]
        for oldest in idle[:-MAX_IDLE]:
            if self._owners.pop(oldest, None):  # or another step of a batch has
                await _disconnect(oldest)
        await asyncio.gather(*(self._keep(toolset, tenant, run_id) for toolset in toolsets.values()))

    async def close(self) -> None:
        await asyncio.gather(*map(_disconnect, self._owners))

    async def _keep(self, toolset: "MCPToolset[Any]", tenant: str | None, run_id: str) -> None:
        client = toolset.client
        # A server may remember what it was told. `agent.run` shares only a kept-alive process between runs.
        owner = (tenant, "" if getattr(client.transport, "keep_alive", False) else run_id)
        if self._owners.get(client) == owner and await _answers(client):
            return
        await _disconnect(client)
        self._owners[client] = owner
        if _can_open_ahead(toolset):
            with suppress(Exception):  # the step tries again, and reports the failure
                # The session's tasks would otherwise hold this step's context variables for good.
                await asyncio.create_task(client.__aenter__(), context=Context())  # type: ignore[no-untyped-call]


def _mcp_toolsets(agent: AbstractAgent[Any, Any]) -> "dict[Client[Any], MCPToolset[Any]]":
    """Those that a function builds for a run are not among them."""
    if not (mcp := sys.modules.get("pydantic_ai.mcp")):
        return {}
    return {leaf.client: leaf for leaf in toolsets_in(agent) if isinstance(leaf, mcp.MCPToolset)}


def _can_open_ahead(toolset: "MCPToolset[Any]") -> bool:
    """Not if it needs the run, for credentials or to answer the server, nor if it connects only when called."""
    callbacks = toolset.client._session_kwargs
    answers_server = callbacks.get("sampling_callback") or callbacks.get("elicitation_callback")
    return not (toolset._resolves_per_run or answers_server or toolset._kept_tools is not None)


async def _answers(client: "Client[Any]") -> bool:
    with suppress(Exception):  # the newest protocol has no ping
        await asyncio.wait_for(client.list_tools_mcp(cache_mode="bypass"), PROBE_SECONDS)
        return True
    return False


async def _disconnect(client: "Client[Any]") -> None:
    try:
        await client.close()  # type: ignore[no-untyped-call]
    except Exception:  # whatever broke the session is raised again here, before the transport is closed
        with suppress(Exception):
            await client.transport.close()
