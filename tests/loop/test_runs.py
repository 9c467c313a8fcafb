import pytest
from pydantic_ai import ModelMessagesTypeAdapter

from tests.scripted import Script, call, event_types, run


@pytest.mark.parametrize("chain", [False, True])
def test_a_run_alternates_turns_and_rounds_and_reports_them(deploy, chain):
    agent = Script([call("add", a=1, b=2), call("add", a=3, b=4)], call("add", a=3, b=7), "ten").agent()

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        return a + b

    deployment = deploy(agent, options={"chain": chain})
    done = run(deployment)

    assert (done.status, done.stop, done.output, done.failure) == ("completed", "completed", "ten", None)
    assert (done.rounds, done.tool_calls, done.usage.requests) == (2, 3, 3)
    messages = ModelMessagesTypeAdapter.validate_python(deployment.client.messages(done.run_id))
    assert [part.content for message in messages[2::2] for part in message.parts] == [3, 7, 10]
    assert done.usage.input_tokens == sum(message.usage.input_tokens for message in messages[1::2]) > 0
    assert event_types(deployment, done) == [
        "run_started",
        *["turn_completed", "tool_completed", "tool_completed"],
        *["turn_completed", "tool_completed"],
        *["turn_completed", "answered", "run_ended"],
    ]
