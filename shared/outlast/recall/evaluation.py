"""Each item runs on an agent of its own under each config, in a deployment that lasts as long as the eval."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic_ai import Agent
from pydantic_ai.models import Model

from outlast.client import Client
from outlast.harness import Harness
from outlast.local.errors import LocalError
from outlast.local.in_process import temporary_deployment
from outlast.loop.policy import Rules

INSTRUCTIONS = """\
Old messages drop out of this conversation. When you are told a fact, keep it with a tool if you have one for that,
and repeat it in your reply. When you are asked for a fact, reply with its value alone, or with `unknown`."""

CONFIGS: dict[str, dict[str, Any]] = {
    "window": {},
    "notes": {"context_reset": True},
    "memory": {"memory": True},
    "episodes": {"memory": True, "episodes": {"trigger": 2}, "policy": Rules(tools={"memory": "deny"})},
}


class Item(BaseModel, extra="forbid"):
    id: str
    messages: list[str] = Field(min_length=2, max_length=1000, description="The last asks for the fact.")
    expect: str


class Row(BaseModel):
    config: str
    item: str
    result: Literal["recalled", "forgot", "error"]
    answer: str  # or what went wrong
    tokens: int


def read_items(text: str) -> list[Item]:
    items = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                items.append(Item.model_validate_json(line))
        except ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"]), first["msg"]])
            raise LocalError(f"Line {number} of the fixture: {cause}") from None
    if not items:
        raise LocalError("The fixture has no items.")
    return items


def evaluate(items: Sequence[Item], model: Model, window: int) -> Iterator[Row]:
    harness = Harness()
    for name, options in CONFIGS.items():
        harness.add(Agent(model, name=name, instructions=INSTRUCTIONS), window=window, **options)
    with temporary_deployment(harness, chain=True) as deployment:
        for config in CONFIGS:
            for number, item in enumerate(items):
                yield _run_item(deployment.client, f"{config}/{number}", item)


def _run_item(client: Client, agent_id: str, item: Item) -> Row:
    for message in item.messages:
        client.send(agent_id, message or " ")
        if (agent := client.wait_for_agent(agent_id)).last_error:
            break
    answer = agent.last_error.message if agent.last_error else str(agent.last_answer).strip()
    result: Any = "error" if agent.last_error else "recalled" if answer == item.expect else "forgot"
    return Row(config=agent.kind, item=item.id, result=result, answer=answer, tokens=agent.tokens_used)
