import json
from datetime import timedelta

import pytest

from outlast import Harness
from outlast.features.episodes import firings
from tests.agents.bot import AGENT, SCOPE, Bot, fail, ops, step_until, tell


def facts(messages):
    """One from each episode, and two that are not valid."""
    episodes = json.loads(messages[-1].parts[0].content)
    found = [{"subject": "it", "relation": "said", "object": e["text"], "episodes": [e["id"]]} for e in episodes]
    return "```json\n" + json.dumps({"facts": [*found, {"subject": "x"}, found[0] | {"episodes": ["s99"]}]}) + "\n```"


def consolidate(deployment):
    return deployment.client.wait(deployment.client.start_pass(AGENT).run_id)


def pending(deployment):
    return [episode.text for episode in deployment.client.episodes(SCOPE) if not episode.consolidated]


def test_episodes_need_a_store():
    for memory in (None, {"keep": "state"}):
        with pytest.raises(ValueError, match="`episodes` need `memory`"):
            Harness().add(Bot().agent(), memory=memory, episodes=True)


def test_an_op_appends_one_episode_unless_it_is_silent_failed_or_unattended(deploy):
    bot = Bot(long=["é" * 9], quiet=["HEARTBEAT_OK"], bad=[fail])
    deployment = deploy(bot.agent(), memory=True, episodes={"max_text_bytes": 7}, heartbeat={"every": 600})
    deployment.crash_next("episode")
    agent = tell(deployment, "long", "quiet", "bad")
    deployment.advance(600)
    assert "tick" in bot.heard
    episodes = [(e.run_id, e.text, e.stop) for e in deployment.client.episodes(SCOPE)]
    assert episodes == [(f"{agent.incarnation}:s1", "ééé", "completed")]


def test_an_episode_that_is_recorded_as_a_message_arrives_counts_once(deploy):
    deployment = deploy(Bot().agent(), memory=True, episodes=True)
    deployment.client.send(AGENT, "a")
    step_until(deployment, lambda: list(deployment.client.episodes(SCOPE)))
    assert tell(deployment, "b").last_answer == "re: b"
    deployment.drain()
    assert pending(deployment) == ["re: a", "re: b"]


def test_a_pass_turns_the_oldest_episodes_into_entries_once_and_reports_those_lost(deploy):
    bot = Bot(episodes=[facts])
    deployment = deploy(bot.agent(), memory=True, episodes={"max_episodes": 3, "max_pass_episodes": 2})
    tell(deployment, "a", "b", "c", "d")
    deployment.crash_next("model")
    assert deployment.client.start_pass(AGENT).run_id == (first := consolidate(deployment)).run_id
    assert first.output == {"facts": 2, "facts_refused": 0, "episodes": 2, "episodes_lost": 1}
    assert tell(deployment).memory == {"memory": ["it said re: b [episodes: s2]", "it said re: c [episodes: s3]"]}
    assert (pending(deployment), bot.tools) == (["re: d"], set())
    assert [row.status == "ok" for row in deployment.client.ledger(run_id=first.run_id)] == [False, True]

    deployment.drain()
    assert consolidate(deployment).output["episodes_lost"] == 0
    deployment.drain()
    assert consolidate(deployment).stop == "nothing_to_do"


@pytest.mark.parametrize("stop", ["invalid_reply", "budget_exceeded", "disabled", "reset"])
def test_a_pass_that_stops_writes_and_marks_nothing(deploy, stop):
    def reset(messages):
        deployment.client.control(AGENT, "reset_memory")
        return facts(messages)

    bot = Bot(episodes=[{"invalid_reply": "no JSON", "reset": reset}.get(stop, facts)])
    deployment = deploy(bot.agent(), memory=True, episodes=True)
    tell(deployment, "a")
    if stop == "budget_exceeded":
        deployment.client.set_budget("run", tokens=1)
    elif stop == "disabled":
        (harness := Harness()).add(bot.agent(), memory=True)
        deployment.redeploy(harness)
    assert (consolidate(deployment).stop, tell(deployment).memory) == (stop, {})
    assert pending(deployment) == ([] if stop == "reset" else ["re: a"])


def test_a_trigger_runs_a_pass_at_every_nth_episode_before_the_next_op(deploy):
    bot, cheap = Bot(), Bot(episodes=[facts])
    episodes = {"trigger": 2, "model": cheap.agent().model}
    deployment = deploy(bot.agent(), memory={"blocks": {"memory": 90}}, episodes=episodes)
    agent = tell(deployment, "a", "b", "c", "d")
    assert [run.run_id.rpartition(":")[2] for run in ops(deployment)] == ["s1", "s2", "p1", "s3", "s4", "p2"]
    assert ("re: b" in bot.infos[2].instructions, len(cheap.requests)) == (True, 2)
    assert (agent.last_error.code, pending(deployment)) == ("facts_refused", ["re: d"])


def test_the_schedule_serves_those_that_have_waited_longest_first(deploy, monkeypatch):
    settings = {"consolidation": {"every": timedelta(hours=1), "max_passes": 2}}
    deployment = deploy(
        Bot(episodes=[facts], quiet=["HEARTBEAT_OK"]).agent(), settings=settings, memory=True, episodes=True
    )
    client = deployment.client
    deployment.advance(1)

    def fire(*talkers):
        for name in talkers:
            tell(deployment, f"to {name}", agent=f"support/{name}")
            deployment.advance(1)
        deployment.advance(3600)
        return next(client.consolidations())

    tell(deployment, "quiet", agent="support/idle")
    first = fire("c", "a", "b")
    assert (first.listed, first.idle, first.due, first.started, first.waiting) == (4, 1, 3, 2, 1)
    assert [(row.agent_id, row.stop) for row in first.passes] == [
        ("support/c", "completed"),
        ("support/a", "completed"),
    ]
    assert [row.agent_id for row in fire("a", "c").passes] == ["support/b", "support/a"]

    tell(deployment, "more", agent="support/a")
    tell(deployment, "more", agent="support/b")
    client.start_pass("support/c")
    failing, start = [ConnectionError], firings.start_pass
    monkeypatch.setattr(firings, "start_pass", lambda *a: fail(failing.pop()) if failing else start(*a))
    last = client.consolidate()
    assert (last.running, last.failed, last.started, "re: " in last.model_dump_json()) == (1, 1, 1, False)
