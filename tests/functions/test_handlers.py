import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.xdist_group("functions")
NO_FAILURES = {"batchItemFailures": []}


@pytest.mark.slow
def test_the_sample_events_take_a_run_to_its_first_wait(lambdas):
    started = lambdas.invoke("api", lambdas.sample("api"))
    run_id = json.loads(started["body"])["run_id"]

    assert started["statusCode"] == 201
    for name in ("workflow", "activity", "workflow"):
        assert lambdas.invoke(name, lambdas.sample(name, run_id)) == NO_FAILURES
    assert lambdas.client.get(run_id).status == "suspended"
    assert lambdas.invoke("sweeper", lambdas.sample("sweeper")) == {"woken": 0, "stalled": 0, "queue_age": 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["workflow", "activity"])
def test_a_bad_message_fails_alone_and_one_for_no_task_is_dropped(lambdas, name):
    [record] = lambdas.sample(name)["Records"]
    bad = record | {"messageId": "bad", "body": "{"}

    assert lambdas.invoke(name, {"Records": [bad, record]}) == {"batchItemFailures": [{"itemIdentifier": "bad"}]}
    assert lambdas.invoke(name, {"Records": [bad]}) == {"batchItemFailures": [{"itemIdentifier": "bad"}]}


def test_only_the_function_that_runs_user_code_imports_pydantic_ai():
    program = """
import sys
from outlast.loop.feature import load_all
from outlast_functions import api, migrate, sweeper, workflow
load_all("upkeep"), load_all("erases")
print(sorted(sys.modules))"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)

    assert "'outlast.loop.flow'" in modules
    assert "pydantic_ai" not in modules


@pytest.mark.slow
def test_logs_hold_ids_and_no_text(lambdas, caplog):
    def fail(messages):
        raise ValueError(messages[0].parts[0].content)

    lambdas.shop.replies = [fail]
    run = lambdas.client.start("support", "my secret")
    lambdas.drain()

    [record] = [record for record in caplog.records if record.name == "outlast" and record.levelname == "ERROR"]
    assert (record.run_id, record.error) == (run.run_id, "ValueError")
    assert "secret" not in repr(vars(record))
    assert "my secret" in lambdas.client.get(run.run_id).failure.message
