"""What a release stored opens whole in this one, runs in flight included."""

import base64
import json
from contextlib import closing
from datetime import datetime, timedelta

import psycopg
import pytest

from outlast.engine.sweeper import forget_messages
from outlast.engine.workflow import FORMAT_VERSION
from outlast.local.in_process import Deployment
from tests.promises.caught import DUMPS, LONG, build, receiver


@pytest.mark.parametrize("format", range(1, FORMAT_VERSION + 1))
def test_a_dump_is_migrated_and_all_that_was_waiting_finishes(outlast_database, format):
    beside = json.loads((DUMPS / f"format-{format}.json").read_text())
    with psycopg.connect(outlast_database, autocommit=True) as connection:
        connection.execute((DUMPS / f"format-{format}.dump").read_bytes())
    harness, bot, delivered = build(is_down=False)
    with receiver(204) as (options, told), closing(Deployment(harness, outlast_database, **options)) as deployment:
        deployment._clock.set(datetime.fromisoformat(beside["now"]))
        deployment._cloud.blobs |= {key: base64.b64decode(data) for key, data in beside["blobs"].items()}
        forget_messages(deployment._engine)
        client, ids = deployment.client, beside["runs"]
        assert client.messages(ids["ended"])[0]["parts"][0]["content"] == LONG
        assert [agent.status for agent in client.agents()] == ["idle", "paused", "parked"]
        caught = [[*client.events(ids[name])] for name in ("approval", "budget", "cache")]
        assert "notification_failed" in [event.type for event in caught[0]]
        assert [events[-1].type for events in caught[1:]] == ["turn_postponed"] * 2

        client.set_budget("month", tenant="acme", tokens=100_000)  # the lost attempt has used all there was
        deployment.advance(120)
        assert told.count(ids["approval"]) == 1
        for approval in (*client.approvals(), *client.get(ids["adoption"]).approvals):
            client.approve(approval.run_id, approval.signal)
        client.answer(ids["client"], client.get(ids["client"]).deferred[0].signal, "here")
        if has_function := "function" in ids:  # from format 2
            client.answer(ids["function"], "go", 7)
            assert [run.run_id for run in client.runs(tags={"order": "A-1"})] == [ids["delayed"]]
        client.control("keeper/far", "resume")
        client.set_mesh_budget("desk", "day", tokens=100_000)
        deployment.advance(timedelta(hours=25))

        ended = {name: client.get(id) for name, id in ids.items()}
        assert {run.status for run in ended.values()} == {"completed"}
        outputs = [ended[name].output for name in ("approval", "client", "retry", "later", "check")]
        assert outputs == ["re: steered", "re: client", "back", "re: followup", "re: check"]
        assert [ended[name].output for name in ("budget", "cache")] == ["re: budget", "re: cache"]
        assert [each.stop for name in ("batch", "peer") for each in ended[name].delegations] == ["completed"] * 3
        assert sorted(bot.ran) == [("jot",), *[("refund", 1)] * (3 + has_function)]  # and no recorded step again
        assert (client.profile("support").active, client.agent("capped/parked").last_answer) == ("v2", "re: parked")
        assert {"re: keep", "re: followup", "re: tick", "re: nightly"} <= {*delivered}

        kept = client.agent("keeper/kept")
        assert (kept.memory["memory"], kept.notes) == (["tea", "it said re: keep [episodes: s1]"], "notes")
        assert client.read_file(kept.workspace_run_id, "a.txt") == b"x"
