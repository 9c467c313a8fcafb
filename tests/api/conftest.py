import httpx2
import pytest

from outlast import Harness, Rules
from tests.agents.bot import Bot, remember
from tests.agents.test_workspaces import with_files
from tests.loop.shop import Shop
from tests.scripted import call


@pytest.fixture
def deployment(deploy):
    return deploy(Shop(call("refund", amount=1)).agent(), policy=Rules(write="ask"))


@pytest.fixture
def whole_deployment(outlast_deploy):
    """With something behind every route."""
    steps = [[remember("acme"), call("append")], call("refund", amount=1)]
    harness, bot = Harness(), Bot(hello=steps, hi=["acme"])
    harness.add(with_files(bot), policy=Rules(write="ask"), memory=True, episodes=True, workspace=True, mesh="desk")
    harness.schedule("a", "support", every=3600, tenant="acme")
    return outlast_deploy(harness, chain=True)


@pytest.fixture
def http(deployment):
    return http_of(deployment)


def http_of(deployment):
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
        "policies",
        "kinds",
        "overlays",
    )
    return lambda: [sql(f"SELECT row::text FROM outlast.{table} row ORDER BY 1") for table in tables]
