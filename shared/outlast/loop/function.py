"""A function that is offered as a kind: what it takes, and what it returns."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from outlast.loop.manifest import Signature
from outlast.loop.stored import LoopTask
from outlast.typed import evaluated


class Function:
    def __init__(self, body: Callable[..., Awaitable[Any]]) -> None:
        if not inspect.iscoroutinefunction(body):
            raise TypeError("A workflow must be an `async def` function.")
        parameters = dict(inspect.signature(body).parameters)
        self._body, self.takes_deps = body, parameters.pop("deps", None) is not None
        self._parameter = next(iter(parameters.values()), None)
        if any(each.default is each.empty for each in [*parameters.values()][1:]):
            raise TypeError("A workflow takes one input, and `deps`. Put the rest in a model, or give them defaults.")
        self._input: TypeAdapter[Any] = TypeAdapter(
            annotation_of(body, self._parameter.name) if self._parameter else None
        )
        needs_input = bool(self._parameter and self._parameter.default is self._parameter.empty)
        self.signature = Signature(input_schema=self._input.json_schema(), needs_input=needs_input)
        self.returns = annotation_of(body, "return")

    def given(self, task: LoopTask) -> Callable[[Any], Awaitable[Any]]:
        """It still needs its deps. Raises `ValidationError`."""
        is_given = task.input is not None or self.signature.needs_input
        bound = {self._parameter.name: self._argument(task)} if self._parameter and is_given else {}
        return lambda deps: self._body(**bound, **({"deps": deps} if self.takes_deps else {}))

    def _argument(self, task: LoopTask) -> Any:
        if not task.input_is_json:  # a message, a tick's prompt or a delegate's task
            with suppress(ValidationError):
                return self._input.validate_python(task.input)
        return self._input.validate_json(task.input or "null")


def annotation_of(function: Any, name: str) -> Any:
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, type):
        return function
    function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    return evaluated(getattr(function, "__annotations__", {}).get(name, Any), getattr(function, "__globals__", {}))
