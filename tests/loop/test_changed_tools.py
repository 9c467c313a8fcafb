import pytest
from pydantic_ai import Tool

from outlast import Harness, Rules
from tests.scripted import Script, call, run

TO = {"type": "string", "enum": ["card", "voucher"]}
NOTE = {"anyOf": [{"type": "string"}, {"type": "null"}]}
PAIR = {"prefixItems": [{"type": "string"}, {"type": "integer"}]}


def harness_with(refunds, required=("order", "to"), **changes):
    properties = {"order": {"type": "string"}, "to": TO, "note": NOTE, "pair": PAIR, "default": TO} | changes
    schema = {"type": "object", "properties": properties, "required": [*required]}
    tool = Tool.from_schema(lambda **arguments: refunds.append(arguments), "refund", "Refund.", schema)
    harness = Harness()
    harness.add(Script(call("refund", order="A-1", to="card")).agent(tools=[tool]), policy=Rules(write="ask"))
    return harness


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        ({"required": ("to", "order")}, True),
        ({"to": TO | {"enum": ["voucher", "card"]}}, True),
        ({"default": TO | {"enum": ["voucher", "card"]}}, True),
        ({"note": {"anyOf": NOTE["anyOf"][::-1]}}, True),
        ({"pair": {"prefixItems": PAIR["prefixItems"][::-1]}}, False),
        ({"to": TO | {"enum": ["card", "cash"]}}, False),
        ({"required": ("order",)}, False),
    ],
)
def test_an_approval_survives_a_deploy_only_if_the_schema_accepts_the_same(outlast_deploy, change, runs):
    refunds = []
    deployment = outlast_deploy(harness_with(refunds))
    waiting = run(deployment)
    deployment.redeploy(harness_with(refunds, **change))
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)
    deployment.drain()

    assert refunds == ([{"order": "A-1", "to": "card"}] if runs else [])
