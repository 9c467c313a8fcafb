"""Do ahead what Pydantic AI would leave to a process's first step."""

from importlib import import_module

from pydantic_ai.messages import ModelMessagesTypeAdapter

from outlast.bridge.carry import Carry, Effects


def build_schemas() -> None:
    ModelMessagesTypeAdapter.rebuild()
    for stored in (Carry(), Effects()):
        stored.dump()
    import_module("anyio._backends._asyncio")
