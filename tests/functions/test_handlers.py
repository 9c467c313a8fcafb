import json
import subprocess
import sys

import pytest

from outlast.local.lambda_events import Context
from outlast_functions import activity, api, sweeper, workflow

NO_FAILURES = {"batchItemFailures": []}


def test_the_sample_events_take_a_run_to_its_first_wait(lambdas):
    started = api.handler(lambdas.sample("api"), Context())
    run_id = json.loads(started["body"])["run_id"]

    assert started["statusCode"] == 201
    for name, handler in (("workflow", workflow), ("activity", activity), ("workflow", workflow)):
        assert handler.handler(lambdas.sample(name, run_id), Context()) == NO_FAILURES
    assert lambdas.client.get(run_id).status == "suspended"
    assert sweeper.handler(lambdas.sample("sweeper"), Context()) == {"woken": 0, "stalled": 0}


@pytest.mark.parametrize(("name", "function"), [("workflow", workflow), ("activity", activity)])
def test_a_bad_message_fails_alone_and_one_for_no_task_is_dropped(lambdas, name, function):
    [record] = lambdas.sample(name)["Records"]
    bad = record | {"messageId": "bad", "body": "{"}

    assert function.handler({"Records": [bad, record]}, Context()) == {"batchItemFailures": [{"itemIdentifier": "bad"}]}
    assert function.handler({"Records": [bad]}, Context()) == {"batchItemFailures": [{"itemIdentifier": "bad"}]}


def test_only_the_functions_that_run_user_code_import_pydantic_ai():
    program = "import sys; from outlast_functions import api, workflow, sweeper; print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)

    assert "'outlast.loop.flow'" in modules
    assert "pydantic_ai" not in modules


def test_logs_hold_ids_and_no_text(lambdas, caplog):
    def fail(messages):
        raise ValueError(messages[0].parts[0].content)

    lambdas.shop.replies = [fail]
    run = lambdas.client.start("support", "my secret")
    lambdas.drain()

    [record] = [record for record in caplog.records if record.name == "outlast"]
    assert (record.run_id, record.error) == (run.run_id, "ValueError")
    assert "secret" not in repr(vars(record))
    assert "my secret" in lambdas.client.get(run.run_id).failure.message
