"""The minors that these tests are running on. `make test-minors` runs them on others."""

from importlib.metadata import version

PYDANTIC_AI, HARNESS = (
    tuple(map(int, version(name).split(".")[:2])) for name in ("pydantic-ai-slim", "pydantic-ai-harness")
)

CONFORMANCE_CALLS = {}
if PYDANTIC_AI >= (2, 82):
    from pydantic_ai.capabilities.conformance import CALLS, SCENARIO_RUNS

    CONFORMANCE_CALLS = {**CALLS, **{name: scenario.calls for name, scenario in SCENARIO_RUNS.items()}}
