import inspect
import random
from contextlib import closing

import pytest

from outlast import Harness
from outlast.local.in_process import Deployment
from outlast.local.lambda_events import Context
from tests.bridge import output_cases, request_cases, tool_cases
from tests.bridge.differential import differences, under_agent_run, under_outlast

CASES = {
    name: case
    for module in (tool_cases, output_cases, request_cases)
    for name, case in inspect.getmembers(module, inspect.isfunction)
    if case.__module__ == module.__name__ and not name.startswith("_")
}
CASES |= output_cases.END_STRATEGIES | request_cases.CONFORMANCE

# A round's output calls run after its tools, wherever the model put them.
REORDERED = {"graceful_output_then_tool", "exhaustive_output_then_tool"}
# When a tool has submitted the output, the round's refused text goes to the validators once more.
VALIDATED_AGAIN = {"early_refused_text_output_and_submission"}


@pytest.fixture(scope="module", params=["cold", "held", "hopping"])
def worker(request):
    return request.param


@pytest.fixture(scope="module")
def deployment(reused_database, worker):
    """Shared, because a new deployment takes longer than most cases."""
    with reused_database.lend() as url, closing(Deployment(Harness(), url, chain=worker != "cold")) as deployment:
        yield deployment


@pytest.mark.parametrize("name", CASES)
def test_a_run_matches_agent_run(deployment, name, worker, monkeypatch):
    if worker == "hopping":  # a chain ends whenever its invocation is short of time
        rng = random.Random(name)
        monkeypatch.setattr(Context, "get_remaining_time_in_millis", lambda _: rng.choice((0, 900_000, 900_000)))
    expected = under_agent_run(CASES[name])
    assert expected["requests"], expected["end"]
    if name in REORDERED:
        expected["effects"].reverse()
    if name in VALIDATED_AGAIN:
        expected["effects"].append(expected["effects"][0])

    found = differences(under_outlast(CASES[name], deployment, cold=worker == "cold"), expected)

    assert not found, "\n".join(found[:5])
