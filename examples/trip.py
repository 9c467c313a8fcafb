"""Plan a trip with three agents, a loop, a parallel search, a day's sleep and a callback. The models are scripted.

python trip.py             # the part before the sleep, under plain asyncio
outlast dev trip:harness   # the whole; then `outlast run trip Lisbon`
"""

import asyncio
from datetime import timedelta

from pydantic import BaseModel
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, current_call, sleep, step, wait_for


class Offer(BaseModel):
    what: str
    euros: int


class NothingFound(BaseModel):
    pass


class Consent(BaseModel):
    go: bool


def searcher(name: str, euros: int) -> Agent[None, Offer | NothingFound]:
    def search(messages, info):
        place = messages[0].parts[0].content
        if place == "Atlantis":
            return ModelResponse([ToolCallPart("final_result_NothingFound", {})])
        return ModelResponse([ToolCallPart("final_result_Offer", {"what": f"{name} for {place}", "euros": euros})])

    return Agent(FunctionModel(search), name=name, output_type=Offer | NothingFound)


def suggest(messages, info):
    return ModelResponse([TextPart("Atlantis" if len(messages) == 1 else messages[0].parts[0].content)])


planner = Agent(FunctionModel(suggest), name="planner", instructions="Name one place that fits the wish.")
flights, hotels = searcher("flights", 180), searcher("hotels", 420)
harness = Harness()
for agent in (planner, flights, hotels):
    harness.add(agent)

mailbox: list[str] = []
bookings: dict[str, Offer] = {}


async def find_offers(wish: str) -> list[Offer]:
    prompt, history = wish, None
    for _ in range(3):
        idea = await planner.run(prompt, message_history=history)
        found = await asyncio.gather(flights.run(idea.output), hotels.run(idea.output))
        if len(offers := [each.output for each in found if isinstance(each.output, Offer)]) == 2:
            return offers
        prompt, history = "Nothing goes there. Name another.", idea.all_messages()
    return []


def book(offer: Offer) -> str:
    bookings.setdefault(current_call().key, offer)  # as a booking system takes an idempotency key
    return f"Booked {offer.what}"


@harness.workflow
async def trip(wish: str) -> list[str]:
    offers = await find_offers(wish)
    await sleep("think it over", timedelta(days=1))
    consent = await wait_for("consent", Consent, timeout=timedelta(days=2), notify=mailbox.append)
    return [await step("book", book, offer) for offer in offers if consent.go]


if __name__ == "__main__":
    print(asyncio.run(find_offers("Lisbon")))
