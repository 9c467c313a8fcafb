"""What a run keeps since Pydantic AI 2.84."""

import pytest
from pydantic_ai import Agent, RunContext, Tool, capabilities, exceptions
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel

from outlast import Harness
from tests.bridge.differential import call, differences, under_agent_run, under_outlast
from tests.bridge.installed import PYDANTIC_AI
from tests.scripted import Script

pytestmark = pytest.mark.skipif(PYDANTIC_AI < (2, 84), reason="this minor has none of it")


def a_found_tool_is_withdrawn(world):
    async def weather() -> str:
        return world.did("weather")

    async def until_the_echo(ctx, tool):
        return None if world.effects else tool

    tool = Tool(weather, defer_loading=True, prepare=until_the_echo)
    return world.agent(call("search_tools", queries=["weather"]), call("echo"), call("echo"), tools=[tool])


class CannotBeForced(FunctionModel):
    def _classifies_rejected_tool_choice(self):
        return True


def a_model_refuses_a_forced_tool_choice(world):
    scripted = world.model(call("echo"), call("final_result", response=1))

    async def respond(messages, info):
        if not info.model_request_parameters._unforced_tool_choice:
            world.did("refused")
            raise exceptions.ModelFeatureUnsupportedError("stubborn", "tool_choice", "Only `auto`.")
        return await scripted.function(messages, info)

    return Agent(CannotBeForced(respond), name="support", output_type=int, tools=[Tool(lambda: "", name="echo")])


def a_tool_needs_what_its_capability_activated(world):
    class Connecting(AbstractCapability):
        connected = False

        async def on_activate(self, ctx):
            self.connected = True

    async def query(ctx: RunContext) -> str:
        return world.did("connected", connecting.connected)

    connecting = Connecting()
    return world.agent(call("query"), tools=[query], capabilities=[connecting])


@pytest.mark.parametrize(
    "case",
    [a_found_tool_is_withdrawn, a_model_refuses_a_forced_tool_choice, a_tool_needs_what_its_capability_activated],
)
def test_it_matches_agent_run(deploy, case):
    theirs = under_agent_run(case)

    assert theirs["end"] == "completed"
    assert not differences(under_outlast(case, deploy(Script().agent()), cold=True), theirs)


def test_a_capability_that_declares_state_is_refused():
    class Counting(AbstractCapability):
        counts = capabilities.CapabilityState(dict)

    with pytest.raises(ValueError, match=r"state for a run in memory.*accept_capabilities=\[Counting\]"):
        Harness().add(Script().agent(capabilities=[Counting()]))
