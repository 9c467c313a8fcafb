import random

import pytest

from outlast import Harness, Rules
from tests.loop.shop import Shop
from tests.scripted import call, run


def test_each_turn_stores_its_result_once_and_the_instructions_not_at_all(deploy, sql):
    noise = random.Random(0)
    shop = Shop(*[call("fetch", n=n) for n in range(40)])
    agent = shop.agent(instructions=noise.randbytes(4000).hex())
    agent.tool_plain(name="fetch")(lambda n: noise.randbytes(4000).hex())
    deployment = deploy(agent, max_steps=40, options={"chain": True})
    done = run(deployment)

    turns = [
        size
        for (size,) in sql("SELECT length(payload) FROM outlast.events WHERE type = 'turn_completed' ORDER BY sequence")
    ]
    assert (len(turns), turns[0] > 4000, max(turns[1:]) < 1000) == (41, True, True)
    assert sql("SELECT length((state::jsonb - 'limits')::text) < 1000 FROM outlast.runs") == [(True,)]
    assert {message.get("instructions") for message in deployment.client.messages(done.run_id)[::2]} == {
        shop.infos[0].instructions
    }


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM outlast.events WHERE type = 'tool_completed'",
        "UPDATE outlast.events e SET payload = o.payload FROM outlast.events o WHERE (o.sequence, e.sequence) = (1, 2)",
    ],
)
def test_a_missing_or_altered_entry_never_reaches_the_model(outlast_deploy, sql, damage):
    shop, harness = Shop(call("lookup"), call("refund", amount=1)), Harness()
    harness.add(shop.agent(), policy=Rules(write="ask"))
    deployment = outlast_deploy(harness)
    waiting = run(deployment)
    sql(damage)
    deployment.redeploy(harness)
    deployment.client.approve(waiting.run_id, waiting.approvals[0].signal)

    assert deployment.client.wait(waiting.run_id).failure.code == "corrupt_history"
    assert (len(shop.requests), shop.ran) == (2, [("lookup", "A")])
