"""The client for async code. Each method is the sync client's own, run in a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx2

from outlast.client import Client

P = ParamSpec("P")
T = TypeVar("T")

MAX_REQUESTS_AT_ONCE = 100  # as many as the HTTP client has connections


def _call(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._in_thread(partial(method, self._client, *args, **kwargs))

    return call


def _iterate(
    method: Callable[Concatenate[Client, P], Iterator[T]],
) -> Callable[Concatenate["AsyncClient", P], AsyncIterator[T]]:
    @wraps(method)
    async def iterate(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items = method(self._client, *args, **kwargs)
        while (item := await self._in_thread(lambda: next(items, None))) is not None:
            yield item

    return iterate


class AsyncClient:
    """Takes what `Client` takes. A call that is cancelled goes on in its thread until the client is closed."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        authorizer: str | None = None,
        transport: httpx2.BaseTransport | None = None,
    ) -> None:
        self._client = Client(url, api_key, authorizer=authorizer, transport=transport)
        self._threads = ThreadPoolExecutor(MAX_REQUESTS_AT_ONCE, thread_name_prefix="outlast-client")

    start, fork, steer, cancel = _call(Client.start), _call(Client.fork), _call(Client.steer), _call(Client.cancel)
    get, wait, messages = _call(Client.get), _call(Client.wait), _call(Client.messages)
    approve, edit, reject = _call(Client.approve), _call(Client.edit), _call(Client.reject)
    answer, events_link = _call(Client.answer), _call(Client.events_link)
    export_state, retry, retry_all = _call(Client.export_state), _call(Client.retry), _call(Client.retry_all)
    retries, cancel_retries = _call(Client.retries), _call(Client.cancel_retries)
    create_key, revoke_key = _call(Client.create_key), _call(Client.revoke_key)
    runs, approvals, keys = _iterate(Client.runs), _iterate(Client.approvals), _iterate(Client.keys)
    usage, ledger, audit = _iterate(Client.usage), _iterate(Client.ledger), _iterate(Client.audit)
    budgets, set_budget = _iterate(Client.budgets), _call(Client.set_budget)
    limits, set_limits = _iterate(Client.limits), _call(Client.set_limits)
    erase_run, erase_tenant, erasure = _call(Client.erase_run), _call(Client.erase_tenant), _call(Client.erasure)
    send, control, receipt = _call(Client.send), _call(Client.control), _call(Client.receipt)
    agent, agents, wait_for_agent = _call(Client.agent), _iterate(Client.agents), _call(Client.wait_for_agent)
    agent_messages, erase_agent = _call(Client.agent_messages), _call(Client.erase_agent)
    memory, forget, episodes = _call(Client.memory), _call(Client.forget), _iterate(Client.episodes)
    start_pass, consolidate = _call(Client.start_pass), _call(Client.consolidate)
    consolidations, schedules, tick = _iterate(Client.consolidations), _iterate(Client.schedules), _call(Client.tick)
    files, read_file = _iterate(Client.files), _call(Client.read_file)
    tree, meshes, set_mesh_budget = _iterate(Client.tree), _iterate(Client.meshes), _call(Client.set_mesh_budget)
    pause_mesh, resume_mesh = _call(Client.pause_mesh), _call(Client.resume_mesh)
    sample, evaluate, probe = _call(Client.sample), _call(Client.evaluate), _call(Client.probe)
    refine, kinds, profile = _call(Client.refine), _call(Client.kinds), _call(Client.profile)
    policy, set_policy, reset_policy = _call(Client.policy), _call(Client.set_policy), _call(Client.reset_policy)
    versions, version, store_overlay = _iterate(Client.versions), _call(Client.version), _call(Client.store_overlay)
    diff_versions, activate, rollback = _call(Client.diff_versions), _call(Client.activate), _call(Client.rollback)
    inbox = _iterate(Client.inbox)
    events, stream = _iterate(Client.events), _iterate(Client.stream)

    async def close(self) -> None:
        self._client.close()
        self._threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
