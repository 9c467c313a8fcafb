"""A toy feature: an option, a fact, a tool and a route."""

from typing import Annotated

from pydantic import BaseModel
from pydantic_ai import Tool

from outlast.api.problems import reply
from outlast.api.resolver import app, request
from outlast.loop.feature import Feature
from outlast.loop.hooks import BuiltIn, Offered, StepHooks
from outlast.loop.limits import Options
from outlast.loop.stored import AGENT_RUNS, FORK, PEER, View, facts_in


class GreetingOptions(Options):
    greeting: str | None = None


class GreetingFacts(View):
    greetings: Annotated[int, FORK | PEER] = 0


class OfferGreeting(StepHooks):
    def offer(self, step):
        def greet(name: str) -> str:
            step.pending.facts |= GreetingFacts(greetings=GreetingFacts.of(step.facts).greetings + 1)
            return f"{greeting}, {name}!"

        greeting = step.options(GreetingOptions).greeting
        return Offered(tools=[BuiltIn(Tool(greet))]) if greeting else None


class Greetings(BaseModel):
    count: int


@app.endpoint("GET /v1/runs/<run_id>/greetings", "reader", Greetings)
def count_greetings(run_id: str):
    """Count a run's greetings"""
    return reply(Greetings(count=GreetingFacts.of(facts_in(request.run(run_id).state)).greetings))


FEATURE = Feature(__name__, passes_on=AGENT_RUNS, options=GreetingOptions, facts=GreetingFacts, step=[":OfferGreeting"])
