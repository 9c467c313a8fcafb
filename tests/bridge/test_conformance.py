"""Pydantic AI's own cases for a durable engine, with a new worker and new code at each step."""

import pytest
from pydantic_ai import AbstractToolset

from tests.bridge.differential import call, differences, under_agent_run, under_outlast
from tests.bridge.installed import CONFORMANCE_CALLS
from tests.scripted import Script


@pytest.mark.parametrize("name", CONFORMANCE_CALLS)
def test_it_matches_agent_run(deploy, tmp_path, name):
    calls = CONFORMANCE_CALLS[name]

    def case(world):
        built = calls.build(tmp_path)
        toolsets = [each for each in built if isinstance(each, AbstractToolset)]
        capabilities = [each for each in built if not isinstance(each, AbstractToolset)]
        replies = (call(tool, **arguments) for tool, arguments in calls.made)
        return world.agent(*replies, toolsets=toolsets, capabilities=capabilities, with_echo=False)

    theirs = under_agent_run(case)

    assert theirs["end"] == "completed"
    assert not differences(under_outlast(case, deploy(Script().agent()), cold=True), theirs)
