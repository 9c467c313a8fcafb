"""What went wrong on the way to an MCP server. Its SDK is an optional extra, so it is only looked at once loaded."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import httpx2

_MARK = "outlast/refusal"
_INTERNAL_ERROR, _CONNECTION_CLOSED, _REQUEST_TIMEOUT = -32603, -32000, -32001


def keep_http_statuses() -> None:
    if transport := sys.modules.get("mcp.client.streamable_http"):
        _wrap_requests(transport)


@cache
def _wrap_requests(transport: Any) -> None:
    """The SDK reports a 502 and a 401 alike, but passes on a JSON-RPC error in a body. So the status goes in one."""
    send = transport.stream_within_origin

    @asynccontextmanager
    async def send_and_tell(*args: Any, **kwargs: Any) -> AsyncIterator[httpx2.Response]:
        async with send(*args, **kwargs) as response:
            status, is_json = response.status_code, "json" in response.headers.get("content-type", "")
            if status in (408, 429) or status > 500 or (status == 500 and not is_json):  # else it may say why itself
                data = {_MARK: {"status": status, "retry_after": response.headers.get("retry-after", "")}}
                error = {"code": _INTERNAL_ERROR, "message": f"The MCP server answered {status}", "data": data}
                body = {"jsonrpc": "2.0", "id": None, "error": error}
                yield httpx2.Response(status, json=body, request=response.request)
            else:
                yield response

    transport.stream_within_origin = send_and_tell


def refusal_in(error: BaseException) -> dict[str, str] | None:
    """Its `status` and `retry_after`."""
    data = getattr(error, "data", None) if _is_mcp(error) else None
    return data.get(_MARK) if isinstance(data, dict) else None


def failure_behind(error: BaseException | None) -> Exception | None:
    """The connection's and not the tool's, which Pydantic AI has made a message for the model."""
    for _ in range(3):
        if isinstance(error, Exception) and _is_mcp(error):
            broke = getattr(error, "code", None) in (_CONNECTION_CLOSED, _REQUEST_TIMEOUT)
            return error if broke or refusal_in(error) else None
        error = error and error.__cause__
    return None


def _is_mcp(error: BaseException) -> bool:
    return type(error).__module__.startswith("mcp.")
