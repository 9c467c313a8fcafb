"""Which failures pass, and which requests surely cost nothing."""

import socket

import botocore.exceptions
import httpx2
import psycopg
from pydantic_ai.exceptions import (
    AgentRunError,
    ModelAPIError,
    ModelConnectionError,
    ModelEmptyResponseError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelRequestRejectedError,
    ModelRequestTimeout,
    ModelServerError,
    ModelUnavailableError,
)

_TURNED_AWAY = (ModelRateLimitError, ModelUnavailableError, ModelServerError)
_NEVER_CONNECTED = (ConnectionRefusedError, socket.gaierror, httpx2.ConnectError, httpx2.ConnectTimeout)
_TRANSIENT = (
    *_TURNED_AWAY,
    *_NEVER_CONNECTED,
    ModelConnectionError,
    ModelEmptyResponseError,
    ModelRequestTimeout,
    ConnectionError,
    TimeoutError,
    httpx2.NetworkError,
    httpx2.TimeoutException,
    httpx2.RemoteProtocolError,
    psycopg.OperationalError,
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
)
_CUT_SHORT = (408, 499)  # the provider may have begun


def retry_after(error: BaseException) -> float | None:
    """Of a model, an MCP server or `deps`: the seconds asked for, 0 if none were, or None if waiting is no use."""
    if isinstance(error, BaseExceptionGroup):  # every member of a fallback failed; any one may recover
        return min((wait for e in error.exceptions if (wait := retry_after(e)) is not None), default=None)
    status = _status_of(error) or 0
    if isinstance(error, ModelQuotaExceededError):
        return None
    if status in (409, 429, *_CUT_SHORT) or status >= 500 or isinstance(error, _TRANSIENT):
        return (error.retry_after or 0) if isinstance(error, ModelAPIError) else 0
    # Libraries wrap what went wrong in errors of their own. Pydantic AI's are already classified.
    return retry_after(error.__cause__) if error.__cause__ and not isinstance(error, AgentRunError) else None


def was_refused(error: BaseException) -> bool:
    """Whether a request that ended so, with no output, surely cost nothing."""
    if status := _status_of(error):
        return status >= 400 and status not in _CUT_SHORT and not isinstance(error, ModelConnectionError)
    if isinstance(error, ModelConnectionError):
        return error.phase in ("pool", "connect")
    return isinstance(error, (*_TURNED_AWAY, *_NEVER_CONNECTED, ModelRequestRejectedError, ModelQuotaExceededError))


def _status_of(error: BaseException) -> int | None:
    if isinstance(error, botocore.exceptions.ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code
    return error.status_code if isinstance(error, ModelHTTPError) else None


def describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(describe(member) for member in error.exceptions)
    name = next(cls.__name__ for cls in type(error).__mro__ if not cls.__name__.startswith("_"))
    return f"{name}: {error}" if str(error) else name
