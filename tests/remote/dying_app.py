"""The example's deployment, with a model whose worker is killed in its first try at each piece of text."""

import asyncio
import os
import signal
from pathlib import Path

from pydantic_ai.models.function import FunctionModel
from web_chat import harness, script, support

__all__ = ["harness"]


async def dies_once(messages, info):
    mark = Path(f"died-{messages[-1].conversation_id}-{len(messages)}")
    async for piece in script(messages, info):
        if isinstance(piece, str) and not mark.exists():
            mark.touch()
            yield "STALE " * 50
            await asyncio.sleep(0)
            os.kill(os.getpid(), signal.SIGKILL)
        yield piece


support.model = FunctionModel(stream_function=dies_once)
