import json

import pytest
from pydantic_ai import TextPart, ThinkingPart
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall

from outlast import RemoteAgent, Rules
from tests.loop.shop import Shop


class StreamingShop(Shop):
    def agent(self, name="support", **options):
        agent = super().agent(name, **options)
        agent.model.stream_function = self.stream
        return agent

    async def stream(self, messages, info):
        for index, part in enumerate((await self.respond(messages, info)).parts):
            if isinstance(part, TextPart):
                yield part.content
            elif isinstance(part, ThinkingPart):
                yield {index: DeltaThinkingPart(content=part.content)}
            else:
                yield {index: DeltaToolCall(part.tool_name, json.dumps(part.args), tool_call_id=part.tool_call_id)}


@pytest.fixture
def shop(deploy):
    """`shop(*replies)`: a deployed shop that asks about refunds, with its `remote` agent and its `local` one."""

    def shop(*replies, may_decide=("refund",), agent=None, settings=None, **profile):
        shop = StreamingShop(*replies)
        shop.local = shop.agent(**agent or {})
        shop.deployment = deploy(shop.local, **{"policy": Rules(write="ask")} | profile)
        shop.client = shop.deployment.client
        shop.remote = RemoteAgent(shop.local, shop.client, may_decide, **settings or {})
        return shop

    return shop
