"""A chat that streams its answers and remembers its thread. Without MODEL, its model is scripted.

outlast dev chat:harness   # from this folder; export what it prints, then:
python chat.py
"""

import asyncio
import os
import sys
from collections.abc import Iterable

from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from outlast import AsyncClient, Harness

model = os.environ.get("MODEL") or TestModel(custom_output_text="I am scripted, so I always say this.")
harness = Harness()
harness.add(Agent(model, name="chat"))


async def main(client: AsyncClient, lines: Iterable[str]) -> None:
    thread_id, shown = None, ""
    for line in filter(str.strip, lines):
        run = await client.start("chat", line, thread_id=thread_id, stream=True)
        thread_id = run.thread_id
        async for item in client.stream(run.run_id):
            if item.type == "start" and shown:  # the last attempt was lost
                print(" [again]")
                shown = ""
            elif item.type == "delta":
                print(item.text, end="", flush=True)
                shown += item.text
            elif item.type == "turn_completed":
                print(item.text.removeprefix(shown))
                shown = ""
        (await client.get(run.run_id)).raise_for_status()


if __name__ == "__main__":
    asyncio.run(main(AsyncClient(), sys.stdin))
