"""The client for async code."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Self

import httpx2

from outlast.client.requests import Requests

MAX_THREADS = 100


class AsyncClient(Requests):
    """Takes what `Client` takes, or an async transport. Only a sync one needs threads, which a cancel cannot stop."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        authorizer: str | None = None,
        transport: httpx2.BaseTransport | httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        super().__init__(url, api_key, authorizer, transport)
        self._sync_http = httpx2.Client(**self._http_options) if isinstance(transport, httpx2.BaseTransport) else None
        self._threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="outlast-client")
        self._http_by_loop: dict[asyncio.AbstractEventLoop, httpx2.AsyncClient] = {}

    async def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._sync_http:
            self._sync_http.close()
        elif http := self._http_by_loop.get(asyncio.get_running_loop()):
            await http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, method: str, path: str, **options: Any) -> httpx2.Response:
        loop = asyncio.get_running_loop()
        if self._sync_http:
            # A deployment in this process works inside the request, and must see a test's `agent.override`.
            send = partial(copy_context().run, self._sync_http.request, method, path, **options)
            return await loop.run_in_executor(self._threads, send)
        if not (http := self._http_by_loop.get(loop)):  # a connection works only in the loop that opened it
            http = httpx2.AsyncClient(**self._http_options)
            live = {other: theirs for other, theirs in self._http_by_loop.items() if not other.is_closed()}
            self._http_by_loop = live | {loop: http}
        return await http.request(method, path, **options)

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
