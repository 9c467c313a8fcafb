import asyncio
import threading

import httpx2
from werkzeug import Request, Response

from outlast import AsyncClient
from outlast.local.wsgi import serving


def test_polls_hold_no_thread_and_an_abandoned_one_ends_at_once():
    async def main():
        waiting, all_are_in = set(), asyncio.Event()

        class Api(httpx2.AsyncBaseTransport):
            async def handle_async_request(self, request):
                if "wait" in request.url.params:
                    waiting.add(request)
                    if len(waiting) == 150:
                        all_are_in.set()
                    try:
                        await asyncio.Future()
                    finally:
                        waiting.remove(request)
                return httpx2.Response(200, json={"kinds": []})

        async with AsyncClient("http://outlast.test", "key", transport=Api()) as client:
            polls = asyncio.gather(*(client.wait("run_1") for _ in range(150)))
            await asyncio.wait_for(all_are_in.wait(), 60)
            assert await client.kinds() == []
            assert not [thread for thread in {*threading.enumerate()} - before if "outlast-client" in thread.name]
            polls.cancel()
            await asyncio.wait([polls])
            assert polls.exception() and not waiting

    before = {*threading.enumerate()}
    asyncio.run(main())


def test_one_client_serves_one_event_loop_after_another():
    with serving(Request.application(lambda _: Response('{"kinds": []}'))) as url:
        client = AsyncClient(url, "key")
        assert [asyncio.run(client.kinds()) for _ in range(3)] == [[]] * 3
