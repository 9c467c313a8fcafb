"""A support agent whose refunds wait for a person. `outlast dev app:harness` runs it from this folder."""

from pydantic_ai import Agent

from outlast import Harness, Rules, current_call

ORDERS = {"A-1042": {"item": "ceramic teapot", "paid": "$40", "status": "arrived broken"}}

support = Agent("bedrock:global.anthropic.claude-sonnet-4-6", name="support", instructions="Help with orders.")


@support.tool_plain(metadata={"effect": "read_only"})
def lookup(order: str) -> dict[str, str]:
    """Look up an order by its number."""
    return ORDERS.get(order, {"error": "no such order"})


@support.tool_plain
def refund(order: str, amount: int) -> str:
    """Refund an order, in whole dollars."""
    # A real one would give this key to the payment provider, so that a repeat after a crash pays nothing.
    return f"Refunded ${amount} for order {order} (reference {current_call().key})."


harness = Harness()
harness.add(support, policy=Rules(write="ask"))
