import pytest
from pydantic_ai import Agent, ModelRetry

from outlast import Client, Harness, RetryLater, current_call
from tests.agents.bot import AGENT, Bot
from tests.scripted import Script, call, run, stored_results

DAY = 24 * 3600


def flaky(*errors, script=None, **metadata):
    agent, keys, left = (script or Script(call("pay"))).agent(), [], [*errors]

    @agent.tool_plain(metadata=metadata)
    def pay():
        keys.append(current_call().key)
        if left:
            raise left.pop(0)
        return "paid"

    return agent, keys


@pytest.mark.parametrize(
    ("errors", "metadata", "tries", "result"),
    [
        ([OSError("a")], {}, 1, "OSError: a"),
        ([OSError("a"), KeyError()], {"retries": 2}, 3, "paid"),
        ([OSError("a"), OSError("b")], {"retries": 1}, 2, "OSError: b"),
        ([RetryLater(after=DAY)] * 3, {}, 4, "paid"),
        ([RetryLater(after=1)], {"at_most_once": True}, 1, "RetryLater: the tool asked to be tried again in 1 s"),
    ],
)
def test_a_tool_is_tried_again_only_if_it_asks(deploy, errors, metadata, tries, result):
    agent, keys = flaky(*errors, **metadata)
    deployment = deploy(agent)

    assert stored_results(deployment, run(deployment))[0]["content"] == result
    assert keys == [keys[0]] * tries


def test_a_retry_waits_on_a_timer_and_survives_a_crash(deploy):
    agent, keys = flaky(RetryLater(after=DAY))
    deployment = deploy(agent)
    run_id = deployment.client.start("support", "hi").run_id
    deployment.advance(DAY - 1)
    waiting = deployment.client.get(run_id).waiting
    deployment.crash_next("tool")

    assert (len(keys), waiting.reason, (waiting.retry_at - waiting.since).total_seconds()) == (1, "retry", DAY)
    assert (deployment.client.wait(run_id).output, len(keys)) == ("done", 3)


def test_an_interrupt_does_not_wait_for_the_next_try(deploy):
    bot = Bot(hi=[call("pay")])
    agent, keys = flaky(RetryLater(after=DAY), script=bot)
    deployment = deploy(agent)
    deployment.client.send(AGENT, "hi")
    deployment.drain()
    deployment.client.send(AGENT, "stop", urgency="interrupt")
    deployment.drain()

    assert (deployment.client.agent(AGENT).last_answer, len(keys)) == ("re: stop", 1)
    assert "RetryLater" in str(deployment.client.agent_messages(AGENT))


@pytest.mark.parametrize("metadata", [{"retries": 1, "at_most_once": True}, {"retries": "3"}, {"retries": -1}])
def test_retries_that_cannot_be_kept_to_are_refused(metadata):
    with pytest.raises(ValueError, match="`retries`"):
        Harness().add(flaky(**metadata)[0])


@pytest.mark.parametrize(
    "text",
    [
        "the key {} is wrong",
        "GET https://rates.example/v1?apikey={}x failed",
        "postgresql://me:{}x@db/prod",
        "headers={{'X-Api-Key': '{}x', 'accept': '*/*'}}",
        "Authorization: Basic {}x",
        "[(b'cookie', b'session={}x')]",
    ],
)
@pytest.mark.parametrize("error", [OSError, ModelRetry])
def test_nobody_reads_a_credential_in_an_error(deploy, monkeypatch, text, error):
    monkeypatch.setenv("OUTLAST_SECRETS", '{"RATES": "its-arn"}')
    monkeypatch.setenv("RATES", "hunter2hunter2" if text.startswith("the key") else "unrelated")
    script = Script(call("pay"))
    deployment = deploy(flaky(error(text.format("hunter2hunter2")), script=script)[0])
    done = run(deployment)
    readable = repr([script.requests, deployment.client.messages(done.run_id), *deployment.client.events(done.run_id)])

    assert ("hunter2" in readable, "***" in script.results[0].content) == (False, True)


@pytest.mark.parametrize("where", ["tool", "instructions"])
def test_only_an_operator_reads_a_traceback(deploy, caplog, where):
    def look_up_the_rate():
        raise ZeroDivisionError("private")

    model = Script(call("look_up_the_rate")).agent().model
    deployment = deploy(
        Agent(model, name="support", **{"tools": [look_up_the_rate]} if where == "tool" else {where: look_up_the_rate})
    )
    run_id = run(deployment).run_id
    key = deployment.client.create_key("approver").key
    approver = Client("http://outlast.test", key, transport=deployment.transport)

    [traceback] = [event.traceback for event in deployment.client.events(run_id) if "traceback" in event.model_extra]
    assert "in look_up_the_rate" in traceback
    assert traceback.endswith("ZeroDivisionError: private\n")
    assert "Traceback" not in repr([*approver.events(run_id)])
    assert "private" not in repr([vars(record) for record in caplog.records])
