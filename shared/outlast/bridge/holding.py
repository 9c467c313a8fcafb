"""Keep an agent open from one step of a chain to the next, if it cannot tell.

Each step still starts from what was recorded: the run is put back as it was when it opened, with that step's deps.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar, copy_context
from copy import copy
from dataclasses import dataclass
from functools import cache
from inspect import getattr_static
from operator import is_
from typing import Any

from pydantic_ai import Agent, RunContext, RunUsage
from pydantic_ai._agent_graph import build_run_context
from pydantic_ai._enqueue import PendingMessageQueue
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_graph.graph_builder import ErrorMarker

from outlast.bridge.carry import Run
from outlast.bridge.members import has_only_plain_toolsets
from outlast.bridge.opening import Gate, Opening
from outlast.bridge.support import is_tested
from outlast.bridge.versions import declares_state

_RELAYED = (
    *("prepare_model_request", "on_model_request_error", "after_model_request"),
    *("after_tool_validate", "before_tool_execute", "wrap_tool_execute", "handle_deferred_tool_calls"),
)
# Hooks that fire within a step. The rest fire as a run opens or closes, or change how it is driven.
_WITHIN_A_STEP = {
    *_RELAYED,
    *(
        "get_ordering",
        "get_serialization_name",
        "from_spec",
        "prepare_tools",
        "prepare_output_tools",
        "process_history",
    ),
    *(
        hook.format(stage)
        for hook in ("before_{}", "after_{}", "wrap_{}", "on_{}_error")
        for stage in ("model_request", "tool_validate", "tool_execute", "output_validate", "output_process")
    ),
}
_CONSTANT_IN_THE_LIBRARY = {"get_model_settings", "get_native_tools", "get_wrapper_toolset"}
_GATES_OWN = {*_RELAYED, "get_ordering", "prepare_tools", "get_wrapper_toolset"}


class Holder:
    """For one chain at a time, on the worker's event loop."""

    def __init__(self) -> None:
        self._held: _Held | None = None

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    @asynccontextmanager
    async def open(self, opening: Opening, gate: Gate, usage: RunUsage, deps: Any, anew: bool) -> AsyncIterator[Run]:
        fits_a_relay = _overridden(type(gate)) <= _GATES_OWN
        if anew or not (fits_a_relay and self._held and self._held.was_opened_on(opening)):
            await self.release()
            if not (fits_a_relay and _cannot_tell(opening)):
                async with opening.iterate(gate, usage, deps) as run:
                    yield run
                return
        held, self._held = self._held or _Held(opening, deps), None
        try:
            async with held.lend(gate, usage, deps) as run:
                yield run
        except BaseException as error:
            await held.close(error)
            raise
        if _can_go_on(run):
            self._held = held
        else:
            await held.close()

    async def release(self) -> None:
        if held := self._held:
            self._held = None
            await held.close()


@dataclass
class _Relay(Gate):
    """A run's capabilities are fixed when it opens, and each step has a gate of its own."""

    gate: Gate | None = None


def _relayed(hook: str) -> Callable[..., Any]:
    async def relay(self: _Relay, *arguments: Any, **keywords: Any) -> Any:
        return await getattr(self.gate, hook)(*arguments, **keywords)

    return relay


for _hook in _RELAYED:
    setattr(_Relay, _hook, _relayed(_hook))


class _Held:
    """A task of its own enters and leaves the run, as anyio's scopes demand. Any task may take a step in it."""

    def __init__(self, opening: Opening, deps: Any) -> None:
        self._opening, self._made_of, self._relay = opening, _made_of(opening), _Relay(opening.toolbox)
        self._opened, self._closing = asyncio.Future[Run](), asyncio.Future[BaseException | None]()
        self._variables: dict[ContextVar[Any], Any] = {}  # those that opening it set
        self._task = asyncio.create_task(self._keep(deps))

    def was_opened_on(self, opening: Opening) -> bool:
        now = _made_of(opening)
        return len(now) == len(self._made_of) and all(map(is_, now, self._made_of)) and opening == self._opening

    async def _keep(self, deps: Any) -> BaseException | None:
        outside = copy_context()
        try:
            async with self._opening.iterate(self._relay, RunUsage(), deps) as run:
                self._variables = {v: value for v, value in copy_context().items() if outside.get(v, v) is not value}
                self._put_back = _as_it_is_now(run)
                self._opened.set_result(run)
                if error := await self._closing:
                    raise error
        except BaseException as error:
            if not self._opened.done():
                self._opened.set_exception(error)
            return error
        return None

    @asynccontextmanager
    async def lend(self, gate: Gate, usage: RunUsage, deps: Any) -> AsyncIterator[Run]:
        run = await asyncio.shield(self._opened)
        self._put_back()
        state = run.ctx.state
        self._relay.gate, run.ctx.deps.user_deps = gate, deps
        # New ones, or a `RunContext` that was kept from an earlier step would reach this one's.
        state.usage, state.metadata = usage, self._opening.new_metadata()
        state.message_history = [*state.message_history]
        state.pending_messages = pending = PendingMessageQueue()
        tokens = [
            variable.set(build_run_context(run.ctx) if isinstance(value, RunContext) else value)
            for variable, value in self._variables.items()
        ]
        try:
            yield run
        finally:
            pending.close()
            for token in tokens:
                token.var.reset(token)

    async def close(self, error: BaseException | None = None) -> None:
        """It raises what leaving `agent.iter` would."""
        self._closing.set_result(error)
        raised = await asyncio.shield(self._task)
        if not isinstance(error, asyncio.CancelledError):
            if raised:
                raise raised
        elif not self._opened.exception() and self._opened.result().ctx.deps.cancellation.cancel_requested:
            raise RunCancelled("The agent run was cancelled.") from error  # by its own code


def _made_of(opening: Opening) -> list[object]:
    """A step may change its agent, and a deps factory may put it under an `override`."""
    parts: list[object] = [opening.agent, opening.model, *opening.capabilities]
    for value in vars(opening.agent).values():
        parts += [value.get(None)] if isinstance(value, ContextVar) else value if isinstance(value, list) else [value]
    return parts


def _as_it_is_now(run: Run) -> Callable[[], None]:
    """Gives what puts it back so. Its lists, dicts and sets stay the same objects, because others point at them."""
    state, deps = run.ctx.state, run.ctx.deps
    parts = state, deps, deps.tool_manager, state.compaction_requests, state.appended_messages
    fields = [(vars(part), dict(vars(part))) for part in parts]
    values = [value for _, was in fields for value in was.values()]
    lists = [(value, [*value]) for value in values if isinstance(value, list)]
    tables: list[Any] = [(value, copy(value)) for value in values if isinstance(value, dict | set)]

    def put_back() -> None:
        for table, was in (*fields, *tables):
            table.clear()
            table.update(was)
        for items, were in lists:
            items[:] = were

    return put_back


def _can_go_on(run: Run) -> bool:
    """Not once it has ended or failed, nor with work in the background, which a step's end must stop."""
    deps = run.ctx.deps
    has_failed = isinstance(run._graph_run.next_task, ErrorMarker) or deps.cancellation.cancel_requested
    return not (has_failed or run.result or deps.in_flight._started or deps.in_flight._live)


def _cannot_tell(opening: Opening) -> bool:
    """Whether none of the user's code runs as the agent opens or closes."""
    agent, capabilities = opening.agent, [*opening.capabilities]
    if type(agent) is not Agent or not is_tested():
        return False
    agent.root_capability.apply(capabilities.append)
    is_overridden = any(each.get(None) for each in vars(agent).values() if isinstance(each, ContextVar))
    is_traced = agent._resolve_instrumentation_settings() or isinstance(opening.model or agent.model, InstrumentedModel)
    return (
        not (is_traced or is_overridden or agent._concurrency_limiter or callable(agent._metadata))
        and has_only_plain_toolsets(agent)
        and all(_acts_within_steps(type(each)) and not declares_state(each) for each in capabilities)
    )


def _acts_within_steps(kind: type) -> bool:
    is_the_librarys = kind.__module__.startswith("pydantic_ai.")
    return _overridden(kind) <= _WITHIN_A_STEP | (_CONSTANT_IN_THE_LIBRARY if is_the_librarys else set())


@cache
def _overridden(kind: type) -> set[str]:
    hooks = (name for name, value in vars(AbstractCapability).items() if callable(value) and name[0] != "_")
    return {name for name in hooks if getattr_static(kind, name) is not vars(AbstractCapability)[name]}
