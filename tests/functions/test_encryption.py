import logging
import random
import zlib
from contextlib import suppress
from datetime import timedelta

import pytest
from botocore.client import BaseClient
from moto.core import DEFAULT_ACCOUNT_ID
from moto.kms.models import kms_backends

from outlast import Harness, Rules
from outlast.features.tenants import rotation
from tests.scripted import Script, call

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("functions")]
MARKER = "marker-7f3a"
LARGE = random.Random(0).randbytes(80_000).hex()


def readings(data):
    """The bytes, and whatever can be inflated from near their start."""
    yield data
    for start in range(16):
        with suppress(zlib.error):
            yield zlib.decompress(data[start:])


def test_no_text_is_in_the_database_the_bucket_the_queues_or_the_logs(lambdas, sql, caplog, capfd, monkeypatch):
    def echo(text: str) -> str:
        return text + LARGE

    def fail(text: str) -> str:
        raise ValueError(text)

    def give_up(messages):
        raise ValueError(MARKER)

    script = Script([MARKER, call("echo", text=MARKER), call("fail", text=MARKER)], give_up)
    lambdas.app.harness = Harness(tool_output_limit=0)
    lambdas.app.harness.add(script.agent(tools=[echo, fail]), policy=Rules(tools={"echo": "ask"}), response_cache=True)
    lambdas.cold_start()
    caplog.set_level(logging.INFO, "outlast")
    sent, real = [], BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *call: sent.append(call[2]) or real(*call))
    client = lambdas.client
    id = client.start("support", MARKER, session=MARKER, context={MARKER: MARKER}, idempotency_key=MARKER).run_id
    lambdas.drain()
    client.steer(id, MARKER)
    client.edit(id, client.get(id).approvals[0].signal, {"text": MARKER * 2})
    lambdas.drain()

    assert MARKER in client.get(id).failure.message
    assert str(client.messages(id)).count(MARKER) >= 7
    tables = sql("SELECT tablename FROM pg_tables WHERE schemaname = 'outlast'")
    cells = [cell for [table] in tables for row in sql(f"TABLE outlast.{table}") for cell in row]
    blobs = [params["Body"] for params in sent if "Body" in params]
    logs = [*map(vars, caplog.records), *capfd.readouterr()]
    assert blobs and any("Entries" in params for params in sent) and sql("TABLE outlast.answers") and caplog.records
    for value in (*cells, *blobs, *sent, *logs):
        data = value if isinstance(value, bytes) else repr(value).encode()
        assert not any(MARKER.encode() in reading for reading in readings(data))


def test_a_new_master_key_takes_over_in_batches_and_the_old_one_can_then_go(lambdas, sql, monkeypatch):
    monkeypatch.setattr(rotation, "REWRAP_BATCH", 2)
    client, old, new = lambdas.client, lambdas.settings.master_key_arn, lambdas.new_master_key()
    waiting = [client.start("support", "hi", idempotency_key=str(number)).run_id for number in range(2)]
    lambdas.drain()
    monkeypatch.setenv("OUTLAST_MASTER_KEY_ARN", new)
    lambdas.cold_start()

    lambdas.invoke("sweeper", {})
    assert sorted(master for [master] in sql("SELECT master FROM outlast.data_keys")) == sorted([old, new, new])
    assert all(client.get(id).approvals for id in waiting)
    assert not list(client.audit(action="master_key_rotated"))
    lambdas.cold_start()
    for _ in range(2):
        lambdas.invoke("sweeper", {})
    assert [entry.details for entry in client.audit(action="master_key_rotated")] == [{"master_key": new}]

    del kms_backends[DEFAULT_ACCOUNT_ID]["us-east-1"].keys[old.rpartition("/")[2]]
    for id in waiting:
        client.approve(id, client.get(id).approvals[0].signal)
    lambdas.drain()
    assert [client.get(id).status for id in waiting] == ["completed"] * 2
    assert client.start("support", "hi", idempotency_key="0").run_id == waiting[0]


def test_an_erasure_empties_the_runs_prefix(lambdas):
    erased, kept = (lambdas.client.start("support", LARGE).run_id for _ in range(2))
    report = lambdas.client.erase_run(erased)
    lambdas.clock.set(lambdas.clock.now + timedelta(minutes=35))
    lambdas.invoke("sweeper", {})

    objects = lambdas.clients.s3.list_objects_v2(Bucket=lambdas.settings.payload_bucket)["Contents"]
    assert [item["Key"].partition("/")[0] for item in objects] == [kept]
    assert lambdas.client.erasure(report.id).status == "swept"


def test_messages_are_grouped_by_tenant_so_that_sqs_is_fair(lambdas):
    for tenant in ("acme", None):
        lambdas.client.start("support", "hi", tenant=tenant)
    lambdas.clock.set(lambdas.clock.now + timedelta(minutes=1))
    lambdas.invoke("sweeper", {})
    received = lambdas.clients.sqs.receive_message(
        QueueUrl=lambdas.settings.queue_urls["workflow"], MaxNumberOfMessages=10, MessageSystemAttributeNames=["All"]
    )

    assert sorted(m["Attributes"].get("MessageGroupId", "") for m in received["Messages"]) == ["", "", "acme", "acme"]


def test_a_source_that_is_encrypted_and_in_the_bucket_is_evaluated(lambdas):
    def echo() -> str:
        return LARGE

    lambdas.app.harness = Harness(tool_output_limit=0)
    lambdas.app.harness.add((script := Script(call("echo"))).agent(tools=[echo]))
    lambdas.cold_start()
    source = lambdas.client.start("support", LARGE)
    lambdas.drain()
    lambdas.cold_start()
    job = lambdas.client.evaluate(source.run_id)
    lambdas.drain()
    [found] = lambdas.client.get(job.run_id).output["evaluations"]
    assert (found["first_divergence"], found["replayed"], len(script.requests)) == (None, 1, 4)
    assert script.requests[-1][0].parts[0].content == script.results[0].content == LARGE
