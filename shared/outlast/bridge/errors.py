"""Which model errors are worth another attempt."""

from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelEmptyResponseError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelRequestTimeout,
    ModelServerError,
    ModelUnavailableError,
)

_TRANSIENT = (
    ModelRateLimitError,
    ModelUnavailableError,
    ModelServerError,
    ModelConnectionError,
    ModelEmptyResponseError,
    ModelRequestTimeout,
    ConnectionError,
    TimeoutError,
)


def retry_after(error: BaseException) -> float | None:
    """The seconds that the provider asked us to wait, 0 if it did not say, or None if waiting is no use."""
    if isinstance(error, BaseExceptionGroup):  # every member of a fallback failed; any one may recover
        return min((wait for e in error.exceptions if (wait := retry_after(e)) is not None), default=None)
    by_status = isinstance(error, ModelHTTPError) and (error.status_code in (408, 429) or error.status_code >= 500)
    if isinstance(error, ModelQuotaExceededError) or not (by_status or isinstance(error, _TRANSIENT)):
        return None
    return (error.retry_after or 0) if isinstance(error, ModelAPIError) else 0


def describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(describe(member) for member in error.exceptions)
    name = next(cls.__name__ for cls in type(error).__mro__ if not cls.__name__.startswith("_"))
    return f"{name}: {error}" if str(error) else name
