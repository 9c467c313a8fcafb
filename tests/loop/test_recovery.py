import pytest
from pydantic_ai import Agent, ModelHTTPError, UsageLimits
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from tests.loop.test_threads import said
from tests.scripted import run


class Breaking:
    """A streaming model. Each attempt is a list of what it yields or raises."""

    def __init__(self, *attempts):
        self.attempts, self.requests = list(attempts), []
        self.agent = Agent(FunctionModel(stream_function=self.stream), name="support")
        self.agent.tool_plain(name="lookup")(lambda: "found")

    async def stream(self, messages, info):
        self.requests.append(messages)
        for item in self.attempts.pop(0) if self.attempts else ["whole"]:
            if isinstance(item, Exception):
                raise item
            yield item


def failures(deployment, done):
    return [event for event in deployment.client.events(done.run_id) if event.type == "turn_failed"]


@pytest.mark.parametrize("chain", [False, True])
def test_a_response_that_breaks_off_keeps_what_was_finished_and_is_never_the_output(deploy, chain):
    thought, half_call = {0: DeltaThinkingPart(content="Hm.")}, {2: DeltaToolCall("lookup", '{"a')}
    model = Breaking([thought, "Half", half_call, {3: DeltaThinkingPart(content="And")}, ConnectionError()])
    deployment = deploy(model.agent, model_recovery={"continuation_prompt": "Go on."}, options={"chain": chain})
    started = deployment.client.start("support", "a")
    deployment.client.steer(started.run_id, "b")
    while not model.requests:
        deployment.step()
    deployment.crash_next("model")
    done = deployment.client.wait(started.run_id)

    _, broken, continuation = model.requests[-1]
    assert (done.output, said(model.requests[-1][:1]), said([continuation])) == ("whole", ["a", "b"], ["Go on."])
    assert (broken.state, [part.content for part in broken.parts]) == ("interrupted", ["Hm.", "Half"])
    assert done.usage.requests == 2


def test_a_streak_has_its_own_attempts_and_backoff_and_a_failed_run_keeps_the_broken_text(deploy):
    model = Breaking(*[["Half", ModelHTTPError(503, "m")]] * 9)
    deployment = deploy(model.agent, model_recovery={"max_attempts": 6, "max_delay": 4})
    deployment.crash_next("model")
    done = run(deployment)

    assert (done.failure.code, len(model.requests)) == ("model_recovery_exhausted", 6)
    assert all(0 <= event.retry_after <= 4 for event in failures(deployment, done))
    assert deployment.client.messages(done.run_id)[-1]["state"] == "interrupted"


def test_a_whole_response_ends_the_streak(deploy):
    failing = [[ModelHTTPError(529, "m")]] * 4
    model = Breaking(*failing, [{0: DeltaToolCall("lookup", "{}")}], *failing)

    assert (run(deploy(model.agent, model_recovery=True)).output, len(model.requests)) == ("whole", 10)


@pytest.mark.parametrize("error", [ModelHTTPError(400, "m"), ValueError()])
def test_only_a_transient_failure_is_recovered(deploy, error):
    model = Breaking(["Half", error])

    assert (run(deploy(model.agent, model_recovery=True)).status, len(model.requests)) == ("failed", 1)


@pytest.mark.parametrize("recovery", [True, None])
def test_what_broken_attempts_used_counts_toward_the_limits(deploy, recovery):
    model = Breaking(*[["Half", ConnectionError()]] * 2)
    done = run(deploy(model.agent, model_recovery=recovery, usage_limits=UsageLimits(request_limit=2)), stream=True)

    assert (done.stop, len(model.requests)) == ("usage_limit", 2)


def test_a_sink_gets_the_live_text_and_cannot_fail_the_run(deploy):
    seen = []

    def sink(run, item):
        seen.append((run.run_id, item["type"], item.get("text")))
        raise OSError

    done = run(deploy(Breaking().agent, settings={"on_live": sink}), stream=True)

    assert (done.output, seen) == ("whole", [(done.run_id, "start", None), (done.run_id, "delta", "whole")])
