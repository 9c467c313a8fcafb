"""Logging that holds ids and never the text of a prompt, a result or an error."""

import logging
import traceback

from outlast.text import visible

logger = logging.getLogger("outlast")
tracebacks = logging.Logger("outlast-tracebacks")  # with their messages, so only `outlast dev` gives it a handler


def show_traceback(text: str) -> None:
    tracebacks.info(visible(text))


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
