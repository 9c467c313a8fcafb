"""Features in combination."""

from datetime import timedelta

from pydantic_ai import BinaryContent, ModelResponse, TextPart

from outlast import Harness, Rules
from tests.agents.bot import AGENT, Bot, book, ops, tell, texts
from tests.mesh.team import ask, peers
from tests.mesh.test_meshes import HOUR
from tests.scripted import call, run


def test_follow_ups_batches_streaming_interrupts_passes_and_retention(team):
    delivered = []
    bot = Bot(
        go=[[ask(), ask(task="two")], book()],
        followup=[ask(task="look")],
        hello=[ask(), book()],
        wait=[ask(task="gated")],
        gated=[call("refund", amount=1)],
    )
    profile = {
        "followups": True,
        "parallel_children": 2,
        "context_reset": True,
        "deliver": delivered.append,
        "memory": True,
        "episodes": {"trigger": 1},
        "policy": Rules(write="ask"),
        "response_cache": True,
    }
    deployment = team(bot, support=peers("helper") | profile, helper={"context_reset": True})
    client = deployment.client
    tell(deployment, "go", stream=True)
    assert tell(deployment, "wait").status == "waiting_approval"
    client.send(AGENT, "stop", urgency="interrupt")
    deployment.advance(HOUR)
    assert (list(client.approvals()), client.agent(AGENT).last_answer) == ([], "re: followup")
    assert run(deployment, stream=True).stop == "completed"
    client.set_limits(retention_days=1)
    deployment.advance(timedelta(days=2))
    assert tell(deployment, "go").last_answer == "re: go"
    assert not [o for o in ops(deployment) if o.status == "failed"]


def test_a_child_whose_kind_a_deploy_removes_fails_alone(team):
    bot = Bot(go=[ask()], work=[call("refund", amount=1)])
    deployment = team(bot, support=peers("helper") | {"policy": Rules(write="ask")}, helper={})
    agent = tell(deployment, "go")
    harness = Harness()
    harness.add(bot.agent())
    deployment.redeploy(harness)
    deployment.client.approve(agent.approvals[0].run_id, agent.approvals[0].signal)
    deployment.advance(HOUR)
    assert deployment.client.agent(AGENT).last_answer == "re: go"


def test_a_follow_up_has_the_context_of_the_message_that_booked_it(team):
    delivered = []
    deployment = team(Bot(go=[book()]), support={"followups": True, "deliver": delivered.append})
    tell(deployment, "go", context={"channel": "C1"})
    deployment.advance(HOUR)
    assert [each.context for each in delivered] == [{"channel": "C1"}] * 2


def test_a_follow_up_that_stops_in_its_setup_is_delivered_with_its_agent(team):
    delivered = []
    deployment = team(
        Bot(go=[book()]), support={"followups": True, "max_total_tokens": 20, "deliver": delivered.append}
    )
    tell(deployment, "go")
    deployment.advance(HOUR)
    assert [(each.stop, each.agent) for each in delivered] == [("completed", AGENT), ("tokens_exhausted", AGENT)]


def test_an_agent_of_a_removed_kind_stops_ticking_and_can_be_paused(team):
    deployment = team(bot := Bot(), support={"heartbeat": {"every": 600}})
    tell(deployment, "hi")
    harness = Harness()
    harness.add(bot.agent("other"))
    deployment.redeploy(harness)
    deployment.advance(HOUR)
    assert (len(ops(deployment)), deployment.client.control(AGENT, "pause").status) == (2, "paused")


def test_a_pass_that_always_has_an_invalid_reply_is_not_bought_for_ever(team):
    bot = Bot()
    deployment = team(bot, support={"memory": True, "episodes": True})
    tell(deployment, "hi")
    deployment.advance(23 * HOUR)
    assert bot.heard.count("episodes") == 1


def test_a_refused_message_does_not_wipe_the_conversation(team):
    deployment = team(Bot(), support={"max_request_bytes": 20_000})
    tell(deployment, "my name is Ann", "x" * 30_000)
    assert "my name is Ann" in texts(deployment), [o.stop for o in ops(deployment)]


def test_one_photo_does_not_wipe_the_conversation(team):
    class Seeing(Bot):
        async def respond(self, messages, info):
            return ModelResponse([TextPart("ok")])

    deployment = team(Seeing(), support={})
    agent = tell(deployment, "my name is Ann", ["see", BinaryContent(b"x" * 900_000, media_type="image/png")])
    assert "my name is Ann" in texts(deployment), ([o.stop for o in ops(deployment)], agent.last_error)


def test_a_controls_id_does_not_swallow_a_message(team):
    deployment = team(Bot(), support={})
    tell(deployment, "hi")
    control = {"action": "resume", "id": "e7"}
    deployment.client._http.post("/v1/agents/support/a/controls", json=control).raise_for_status()
    assert tell(deployment, "go", id="e7").last_answer == "re: go"
