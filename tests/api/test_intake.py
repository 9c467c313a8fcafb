"""Runs that a queue or a rule starts."""

import json
from pathlib import Path
from unittest.mock import patch

import psycopg
import pytest
from pydantic import BaseModel

from outlast import ApiError, Harness
from outlast.api.intake import Source
from outlast_functions import intake
from tests.loop.shop import Shop
from tests.loop.test_threads import said

EVENTS = Path(__file__).parents[2] / "events"
EVENT = json.loads((EVENTS / "intake-rule.json").read_text())


class Order(BaseModel):
    order: str


def message(body="hi", id="m1", **settings):
    attributes = {"outlast": {"stringValue": json.dumps(settings)}} if settings else {}
    return {"messageId": id, "body": body, "messageAttributes": attributes}


@pytest.fixture
def shop(outlast_deploy):
    shop, harness, shop.buried = Shop(), Harness(), []
    harness.add(shop.agent(), deps=lambda run: setattr(shop, "context", run.context))

    @harness.workflow
    async def job(order: Order) -> str:
        return order.order

    def take(*records, **source):
        """The ids of those that stay in the queue."""
        source = Source(**{"name": "orders", "kind": "support"} | source)
        reply = intake.handle(shop.deployment._services, source, {"Records": records}, bury)
        return [failure["itemIdentifier"] for failure in reply["batchItemFailures"]]

    def bury(record, problem):
        shop.buried.append(f"{problem.code}: {problem.detail}")

    shop.deployment, shop.take = outlast_deploy(harness), take
    shop.client = shop.deployment.client
    return shop


def test_a_message_starts_one_run_however_often_it_comes(shop):
    shop.deployment.crash_next("model")
    assert shop.take(*[message(tags={"order": "A-1"})] * 2, message(id="m2"), tenant="acme") == []
    shop.deployment.advance(120)

    runs = [*shop.client.runs()]
    assert [(run.status, run.tenant, run.tags) for run in runs] == [
        ("completed", "acme", tags) for tags in ({}, {"order": "A-1"})
    ]
    assert (next(shop.client.events(runs[0].run_id)).by, said(shop.requests[0])) == ("source:orders", ["hi"])


def test_one_event_starts_one_run_of_each_source_that_it_reaches(shop):
    for id, name in enumerate(("orders", "orders", "audit")):
        shop.take(message(json.dumps(EVENT), str(id)), name=name, is_rule=True)
    shop.deployment.drain()

    assert [json.loads(*said(request)) for request in shop.requests] == [{"order": "A-1042"}] * 2
    assert shop.context["event"]["detail-type"] == EVENT["detail-type"]


def test_a_senders_own_key_holds_when_it_sends_again(shop):
    event = EVENT | {"detail": {"order": "A", "outlast": {"idempotency_key": "event"}}}
    for id in "12":
        shop.take(message(id=id, idempotency_key="message"))
        shop.take(message(json.dumps(event | {"id": id, "time": id}), id), is_rule=True)
    assert (len([*shop.client.runs()]), shop.buried) == (2, [])


def test_a_function_gets_json(shop):
    samples = {"Records": [message('\ufeff{"order": "A-1042"}\r\n')]}, EVENT
    runs = [run for sample in samples for run in shop.deployment.start_from(sample, "job")]
    assert [shop.client.wait(run.run_id).output for run in runs] == ["A-1042"] * 2


@pytest.mark.parametrize(
    ("record", "source", "cause"),
    [
        (message("{"), {"kind": "job"}, "invalid_json"),
        (message("{}"), {"kind": "job"}, "'order' is a required property"),
        (message(), {"kind": "gone"}, "unknown_kind"),
        (message(tenant="other"), {}, "cannot set its run's `tenant`"),
        (message(max_steps=1000), {}, "widens_profile"),
        (message(tag={}), {}, "tag"),
        (message(idempotency_key=5), {}, "must be text"),
        (message("[]"), {"is_rule": True}, "must be a JSON object"),
        (message('{"detail": {}}'), {"is_rule": True}, "must be text"),
    ],
)
def test_a_bad_message_is_buried_with_its_cause(shop, record, source, cause):
    assert (shop.take(record, **source), [*shop.client.runs()]) == ([], [])
    assert cause in shop.buried[0]


def test_one_that_may_yet_start_stays_in_its_queue(shop):
    with patch("psycopg.Cursor.execute", side_effect=psycopg.OperationalError):
        assert shop.take(message()) == ["m1"]
    assert shop.take(message(thread_id="t"), message(id="busy", thread_id="t")) == ["busy"]
    shop.client.set_limits("acme", open_runs=1)
    assert shop.take(message(id="in"), message(id="over"), tenant="acme") == ["over"]
    assert not shop.buried


@pytest.mark.parametrize("sample", [{}, {"Records": [{"body": 1}]}])
def test_a_sample_of_neither_shape_is_refused(shop, sample):
    with pytest.raises(ApiError, match="A sample must be"):
        shop.deployment.start_from(sample, "support")
