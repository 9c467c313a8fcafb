import httpx2
import pytest

from outlast import Rules
from tests.loop.shop import Shop
from tests.scripted import call


@pytest.fixture
def deployment(deploy):
    return deploy(Shop(call("refund", amount=1)).agent(), policy=Rules(write="ask"))


@pytest.fixture
def http(deployment):
    headers = {"authorization": f"Bearer {deployment.api_key}"}
    return httpx2.Client(base_url="http://outlast.test", transport=deployment.transport, headers=headers)


@pytest.fixture
def snapshot(sql):
    tables = (
        "runs",
        "events",
        "tasks",
        "waits",
        "api_keys",
        "budgets",
        "limits",
        "erasures",
        "audit",
        "memories",
        "firings",
    )
    return lambda: [sql(f"SELECT row::text FROM outlast.{table} row ORDER BY 1") for table in tables]
