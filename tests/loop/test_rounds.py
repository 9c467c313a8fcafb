from tests.loop.shop import Shop
from tests.scripted import call, run


def test_neighbouring_read_only_calls_run_side_by_side_and_the_rest_in_order(deploy, sql):
    reads = [call("lookup", order=order) for order in "ABCD"]
    shop = Shop([*reads[:2], call("refund", amount=1), call("email"), *reads[2:]])
    deployment = deploy(shop.agent())
    deployment.client.start("support", "hi")
    together = set()
    while deployment.step():
        together.add(
            tuple(n for (n,) in sql("SELECT input->'position' FROM outlast.tasks WHERE type = 'tool' ORDER BY name"))
        )

    assert together == {(), (0, 1), (1,), (2,), (3,), (4, 5), (5,)}


def test_results_keep_call_order_when_calls_finish_out_of_order(deploy):
    shop = Shop([call("lookup", order=order) for order in "AB"])
    deployment = deploy(shop.agent())
    deployment.crash_next("tool")
    run(deployment)

    assert [order for _, order in shop.ran] == ["A", "B", "A"]
    assert [result.content for result in shop.results] == ["order A", "order B"]
