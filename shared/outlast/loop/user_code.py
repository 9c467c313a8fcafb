"""Call the user's own functions, such as a `precheck` or an `input_factory`."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from outlast.loop.step import Step

T = TypeVar("T")


class HookFailed(Exception):
    """The user's code raised its cause. Any other error in a setup is ours, and costs only the attempt."""


def run_hook(step: Step, work: Coroutine[Any, Any, T], timeout: float) -> T:
    try:
        return step.run(work, timeout, step.revoked)
    except Exception as error:
        raise HookFailed from error


async def call(hook: Callable[..., Any], *arguments: object) -> Any:
    """One of the user's functions, sync or async."""
    result = await asyncio.to_thread(hook, *arguments)
    return await result if inspect.isawaitable(result) else result
