"""Logging that holds ids and never the text of a prompt, a result or an error."""

import logging
import traceback

logger = logging.getLogger("outlast")


def log_error(what: str, error: BaseException, **ids: object) -> None:
    """Say what failed and where. An exception's message may quote user data, so it is left out."""
    frames = traceback.extract_tb(error.__traceback__)
    logger.error(
        what,
        extra={
            **ids,
            "error": type(error).__name__,
            "sqlstate": getattr(error, "sqlstate", None),
            "frames": [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames[-8:]],
        },
    )
