"""The Lambda entry points as AWS would run them: settings from the environment, and boto3 against moto."""

import json
import secrets
import sys
from pathlib import Path
from types import ModuleType

import httpx2
import pytest

from outlast import Client, Harness, Rules
from outlast.api import store
from outlast.aws.clients import Clients
from outlast.local import emulator
from outlast.local.clock import StoppedClock
from outlast.local.lambda_events import Context, http_event, sqs_event
from outlast_functions import activity, api, migrate, runtime, workflow
from tests.loop.shop import Shop
from tests.scripted import call

EVENTS = Path(__file__).parents[2] / "events"
KEY = "olk_example"


@pytest.fixture(scope="session")
def moto_url():
    with emulator.moto_server() as url:
        yield url


class Lambdas:
    def __init__(self, clients, shop):
        self.clients, self.shop, self.settings = clients, shop, runtime.settings()
        self.migrated = migrate.handler(self.sample("migrate"), Context())
        store.put_key(runtime.engine().database, "first", KEY, "operator", "")
        self.clock = StoppedClock(runtime.engine().database)
        self.client = Client("http://outlast.test", KEY, transport=httpx2.MockTransport(self._serve))

    def sample(self, name, run_id="run_example"):
        return json.loads((EVENTS / f"{name}.json").read_text().replace("run_example", run_id))

    def drain(self):
        handled = True
        while handled:
            handled = False
            for queue, url in self.settings.queue_urls.items():
                for message in self.clients.sqs.receive_message(QueueUrl=url).get("Messages", ()):
                    handler = workflow.handler if queue == "workflow" else activity.handler
                    assert handler(sqs_event([message["Body"]]), Context()) == {"batchItemFailures": []}
                    handled = self.clients.sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])

    def _serve(self, request):
        event = http_event(
            request.method, request.url.path, request.url.query.decode(), request.headers, request.read()
        )
        reply = api.handler(event, Context())
        return httpx2.Response(reply["statusCode"], headers=reply["headers"], content=reply["body"])


@pytest.fixture
def lambdas(moto_url, outlast_database, monkeypatch):
    shop, app = Shop(call("refund", amount=1)), ModuleType("lambda_app")
    app.harness = Harness()
    app.harness.add(shop.agent(), policy=Rules(write="ask"))
    monkeypatch.setitem(sys.modules, "lambda_app", app)
    monkeypatch.setattr(runtime, "log_as_json", lambda: None)  # it would hide later tests' logs from pytest

    name, clients = f"outlast-{secrets.token_hex(4)}", Clients(moto_url)
    clients.s3.create_bucket(Bucket=name)
    for variable, value in {
        **emulator.create_resources(clients, name),
        "OUTLAST_APP": "lambda_app:harness",
        "OUTLAST_DATABASE_URL": outlast_database,
        "OUTLAST_EMULATOR_URL": moto_url,
        "OUTLAST_PAYLOAD_BUCKET": name,
    }.items():
        monkeypatch.setenv(variable, value)
    yield Lambdas(clients, shop)
    runtime.engine().database.close()
    for cached in (runtime.settings, runtime.engine, api._services, activity.worker):
        cached.cache_clear()
