"""A named agent where parking, pauses, resets, windows and limits meet."""

import pytest
from pydantic_ai import ModelHTTPError

from outlast import ApiError
from tests.agents.bot import AGENT, Bot, tell, texts
from tests.api.test_access import client_with
from tests.scripted import Script, call


def refused_once(status):
    refusals = [ModelHTTPError(status, "m")]

    def reply(messages):
        if refusals:
            raise refusals.pop()
        return "done"

    return reply


def test_a_parked_agent_goes_on_after_its_mesh_is_paused_and_resumed(deploy):
    agent = Script(call("look"), refused_once(401)).agent()
    agent.tool_plain(name="look")(lambda: "seen")
    deployment = deploy(agent, mesh="desk")
    assert tell(deployment, "go").status == "parked"
    deployment.client.pause_mesh("desk")
    deployment.client.resume_mesh("desk")

    assert tell(deployment).last_answer == "done"


def test_a_reset_of_memory_holds_when_a_parked_op_goes_on(deploy):
    script = Script(call("memory", action="add", content="SECRET"), refused_once(401))
    deployment = deploy(script.agent(), memory={"keep": "state"})
    tell(deployment, "go")
    deployment.client.control(AGENT, "reset_memory")
    deployment.advance(100)

    assert "SECRET" not in f"{tell(deployment, 'next').memory} {script.infos[-1].instructions}"


def test_an_exchange_that_is_cut_still_names_its_calls(deploy):
    bot = Bot(go=[call("refund", amount=1), call("refund", amount=2)])
    deployment = deploy(bot.agent(), window=4)
    tell(deployment, "go", "did it work?")

    assert "2 of refund (success)" in bot.requests[-1][0].parts[0].content


def test_a_tick_with_a_small_budget_does_not_shorten_the_conversation(deploy):
    deployment = deploy(Bot().agent(), heartbeat={"every": 60, "budget_tokens": 1500, "max_output_tokens": 20})
    tell(deployment, *(said := [str(number) * 200 for number in range(6)]))
    deployment.advance(70)
    tell(deployment, "last")

    assert texts(deployment)[0] == said[0]


def test_an_agent_between_two_ops_holds_its_place(deploy):
    deployment = deploy(Bot().agent())
    deployment.client.set_limits("acme", open_runs=2)
    acme = client_with(deployment, "caller", "acme")
    for name in "ab":
        acme.send(f"support/{name}", "one")
        acme.control(f"support/{name}", "pause")
        if name == "a":
            acme.send("support/a", "two")
            acme.control("support/a", "resume")
            acme.cancel(next(acme.runs()).run_id)

    with pytest.raises(ApiError, match="2"):
        acme.send("support/c", "one")


def test_a_pass_counts_as_a_start(deploy):
    deployment = deploy(Bot().agent(), memory=True, episodes=True)
    deployment.client.set_limits("acme", starts_per_minute=1)
    tell(deployment, "hi", tenant="acme")

    with pytest.raises(ApiError) as refused:
        deployment.client.start_pass(AGENT, tenant="acme")
    assert refused.value.code == "too_many_starts"


def test_erasing_again_reaches_the_copies_of_an_earlier_incarnation(deploy):
    deployment = deploy(Bot().agent())
    client = deployment.client
    fork = client.fork(f"{tell(deployment, 'SECRET').incarnation}:s1", "again")
    assert client.erase_agent(AGENT).copies == [fork.run_id]
    tell(deployment, "new")
    client.erase_agent(AGENT, copies=True)

    assert fork.run_id not in [each.run_id for each in client.runs()]
