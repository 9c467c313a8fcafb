"""A segment's first step, if any feature needs one: fix what the segment starts from, and record that."""

import asyncio
import inspect
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from outlast.bridge.importing import export_prompt
from outlast.engine.worker import Outcome
from outlast.loop.step import Setup, Step

T = TypeVar("T")


class HookFailed(Exception):
    """The user's code raised its cause. Any other error in a setup is ours, and costs only the attempt."""


def prepare(step: Step) -> list[Outcome]:
    setup = Setup(step.state.limits)
    if "salt" not in step.transcript.task:
        setup.task["salt"] = secrets.token_hex(16)
    for add_to in (*step.setups, *step.last_setups):
        add_to(step, setup)
    data = {"limits": setup.limits.stored()}
    said = [Outcome("steered", {"id": id, "by": "outlast"}, {"input": text}) for id, text in setup.said.items()]
    return [*said, Outcome("prepared", data, {"task": setup.task, "kept": step.kept})]


def make_input(step: Step, setup: Setup) -> None:
    async def make() -> object:
        assert step.definition.input_factory
        async with step.deps() as deps:
            return export_prompt(await call(step.definition.input_factory, step.info, deps))

    setup.task |= {"input": run_hook(step, make(), step.harness.model_timeout), "make_input": False}


def run_hook(step: Step, work: Coroutine[Any, Any, T], timeout: float) -> T:
    try:
        return step.run(work, timeout, step.revoked)
    except Exception as error:
        raise HookFailed from error


async def call(hook: Callable[..., Any], *arguments: object) -> Any:
    """One of the user's functions, sync or async."""
    result = await asyncio.to_thread(hook, *arguments)
    return await result if inspect.isawaitable(result) else result
