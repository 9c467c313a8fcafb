"""What other releases store: a later one's fields are kept, a later format is left alone, and no default is implied."""

import json
import runpy
import sys
from base64 import b64decode
from contextlib import closing, contextmanager
from unittest.mock import patch

import psycopg
import pytest

from outlast import ApiError, Client
from outlast.engine import history, runs
from outlast.engine.change import Change
from outlast.engine.codec import Codec
from outlast.engine.workflow import FORMAT_VERSION
from outlast.local.in_process import URL, Deployment
from outlast.loop.limits import Limits
from outlast.schema import upgrades
from outlast.schema.upgrades import upgrade
from outlast_functions import sweeper
from tests.agents.bot import step_until
from tests.promises.caught import DUMPS
from tests.promises.overlap import without_retries
from tests.promises.overlap_app import build
from tests.promises.rows import (
    LATER,
    add_later_fields,
    everything,
    lacking_later_fields,
    part_of,
    spent_attempts,
    state_of,
)
from tests.scripted import Script

AGENT = "support/a"
MANDATE_FIELDS = {"max_depth", "max_delegations", "peers", "tools", "models", "read_only"}  # those that bound a run
FORMAT_1_LIMITS = {
    "max_steps": 8,
    "max_total_tokens": None,
    "max_output_tokens": None,
    "budget_tokens": None,
    "budget_usd_micros": None,
    "approval_timeout": 3600,
    "max_request_bytes": 2_097_152,
    "read_only": False,
    "loop_guard": True,
    "model_attempts": 4,
    "unattended": False,
    "remembers": False,
    "outage_timeout": 86_400,  # for runs that began before there was one
    "usage_limits": {
        "request_limit": 1000,
        "tool_calls_limit": None,
        "input_tokens_limit": None,
        "output_tokens_limit": None,
        "total_tokens_limit": None,
        "per_request_input_tokens_limit": None,
        "cost_limit": None,
        "count_tokens_before_request": False,
    },
}


@pytest.fixture
def app(outlast_deploy):
    """`app(**support)` gives a deployment that notes its `steps`, and whose client does not retry."""

    def app(chain=True, **support):
        def did(step):
            deployment.steps.append(step)
            deployment.during.pop(step, lambda: None)()

        deployment = outlast_deploy(build(did, **support), chain=chain)
        deployment.steps, deployment.during = [], {}
        transport = without_retries(deployment.transport.handle_request)
        deployment.client = Client(URL, deployment.api_key, transport=transport)
        return deployment

    return app


def run(deployment, kind, input, **settings):
    return deployment.client.wait(deployment.client.start(kind, input, **settings).run_id)


def approve_all(deployment):
    for approval in list(deployment.client.approvals()):
        deployment.client.approve(approval.run_id, approval.signal)
    deployment.drain()


@contextmanager
def later_payloads(marker, *paths):
    """Meanwhile each payload that has the key `marker` is stored with a later field in these parts."""

    def encode_more(self, place, value, **options):
        if isinstance(value, dict) and marker in value:
            changed.append(value := json.loads(json.dumps(value)))
            for path in paths:
                part_of(value, path).update(LATER)
        return encode(self, place, value, **options)

    encode, changed = Codec.encode, []
    with patch.object(Codec, "encode", encode_more):
        yield
    assert changed


# Fields that a later release adds


def test_a_run_keeps_later_fields(app, sql):
    deployment, paths = app(chain=False), ("", "limits", "limits.usage_limits")
    id = run(deployment, "support", "refund A").run_id
    add_later_fields(sql, id, *paths, "calls.0")

    deployment.client.steer(id, "and then")
    deployment.drain()
    assert lacking_later_fields(sql, id, *paths, "calls.0") == []
    approve_all(deployment)
    assert deployment.client.get(id).output == "re: and then"
    assert lacking_later_fields(sql, id, *paths) == []


def test_later_fields_in_a_runs_events_are_kept_in_its_state(app, sql):
    def append_more(self, type, data, payload=None):
        data = json.loads(json.dumps(data))
        for path in {"run_started": ("limits", "limits.usage_limits"), "turn_completed": ("calls.0",)}.get(type, ()):
            part_of(data, path).update(LATER)
        return append(self, type, data | LATER, payload)

    deployment, append = app(), Change.append
    with patch.object(Change, "append", append_more), later_payloads("calls", "", "calls.0"):
        id = run(deployment, "support", "refund A", mandate={}).run_id  # a mandate, so that a setup narrows its limits
    assert lacking_later_fields(sql, id, "limits", "limits.usage_limits", "calls.0") == []

    approve_all(deployment)
    assert deployment.client.get(id).output == "re: refund A"
    assert [*deployment.client.events(id)][-1].type == "run_ended"


def test_later_fields_of_a_mandate_and_of_a_peers_limits_reach_the_delegate(app, sql):
    deployment, peer = app(chain=False), "facts.peers.helper"
    with later_payloads("mandate", "mandate"):
        id = deployment.client.start("lead", "helper lookup A", mandate={"peers": ["helper"]}).run_id
    while not deployment.steps:
        assert deployment.step()
    add_later_fields(sql, id, peer, *(f"{peer}.{part}" for part in ("mandate", "limits", "limits.usage_limits")))

    assert [each.stop for each in deployment.client.wait(id).delegations] == ["completed"]
    assert lacking_later_fields(sql, id, "facts.mandate", peer) == []
    assert lacking_later_fields(sql, f"{id}:d1", "facts.mandate", "limits", "limits.usage_limits") == []


def test_a_named_agent_keeps_later_fields(app, sql):
    deployment, paths = app(), ("", "op", "held.0", "heartbeat")
    client = deployment.client
    for input in ("refund A", "second"):
        client.send(AGENT, input)
    with later_payloads("every", ""):
        id = client.control(AGENT, "set_heartbeat", heartbeat={"every": 600, "prompt": "tick"}).incarnation
    add_later_fields(sql, id, *paths)

    client.send(AGENT, "third")
    assert client.wait_for_agent(AGENT).status == "waiting_approval"
    assert lacking_later_fields(sql, id, *paths) == []
    approve_all(deployment)
    deployment.advance(601)
    assert deployment.steps[-3:] == ["turn 0 of second", "turn 0 of third", "turn 0 of tick"]
    assert client.agent(AGENT).next_wake_at > deployment.now
    assert lacking_later_fields(sql, id, "", "heartbeat") == []


@pytest.mark.parametrize("path", ["", "ceilings"], ids=["the policy", "a group"])
def test_changing_one_key_of_a_policy_keeps_later_fields(app, sql, path):
    client = app().client
    client.set_policy("support", "refine", ceilings={"max_steps": 20})
    [(body,)] = sql("SELECT body FROM outlast.policies")
    part_of(body, path).update(LATER)
    sql("UPDATE outlast.policies SET body = %s", json.dumps(body))

    assert client.policy("support", "refine").policy["ceilings"]["max_steps"] == 20
    client.set_policy("support", "refine", proposal_attempts=3)
    assert sql("SELECT body FROM outlast.policies") == [(body | {"proposal_attempts": 3},)]


def test_an_overlay_with_later_fields_applies(app, sql):
    deployment = app()
    client = deployment.client
    with later_payloads("bounds", "", "bounds"):
        client.activate(
            "support", client.store_overlay("support", {"bounds": {"max_steps": 2}}).version, expected_active=None
        )
    with later_payloads("overlay", "overlay", "overlay.bounds"):
        started = run(deployment, "support", "lookup A")
    client.send(AGENT, "hello")

    assert (started.output, client.wait_for_agent(AGENT).last_answer) == ("re: lookup A", "re: hello")
    assert client.version("support", "v1").overlay == {"bounds": {"max_steps": 2}}
    assert state_of(sql, started.run_id)["limits"]["max_steps"] == 2


def test_a_run_under_an_overlay_with_later_fields_can_be_probed(app):
    deployment = app()
    client = deployment.client
    client.activate(
        "support", client.store_overlay("support", {"guardrails": "Be kind."}).version, expected_active=None
    )
    with later_payloads("overlay", "overlay"):
        source = run(deployment, "support", "hello")

    assert client.wait(client.probe(source.run_id, {}).run_id).output == "re: hello"


@pytest.mark.parametrize("part", ["policy", "base"])
def test_a_refinement_that_began_with_later_fields_in_its_policy_or_overlay_goes_on(app, sql, part):
    deployment = app()
    source = run(deployment, "support", "hello")
    with later_payloads("policy", part):
        id = deployment.client.refine("support", [source.run_id], k=1).run_id

    assert deployment.client.wait(id).status == "completed"
    assert spent_attempts(sql) == []


def test_later_fields_anywhere_in_the_manifest_are_passed_over(app, sql):
    deployment = app(max_steps=3, heartbeat={"every": 600}, memory=True, episodes=True, mandate=True)
    [(body,)] = sql("SELECT body FROM outlast.manifest")
    parts = ("", "limits", "limits.usage_limits", "heartbeat", "memory", "episodes", "mandate")
    for path in ("", "consolidation", *(f"kinds.support.{part}" for part in parts)):
        part_of(body, path).update(LATER)
    sql("UPDATE outlast.manifest SET body = %s", json.dumps(body))

    started = run(deployment, "support", "hello")
    deployment.client.send(AGENT, "hello")
    deployment.advance(1)  # with a sweep
    assert (started.output, deployment.client.agent(AGENT).last_answer) == ("re: hello", "re: hello")
    assert state_of(sql, started.run_id)["limits"]["max_steps"] == 3


# A later format


def set_format(sql, run_id, version=FORMAT_VERSION + 1):
    sql("UPDATE outlast.runs SET version = %s WHERE id = %s", version, run_id)


def refusal_of(call, *arguments, **options):
    with pytest.raises(ApiError) as refusal:
        call(*arguments, **options)
    return refusal.value.status, refusal.value.code


def test_a_run_in_a_later_format_is_left_alone_but_takes_a_decision_and_a_cancel(app, sql):
    deployment = app(chain=False)
    client = deployment.client
    parent = run(deployment, "lead", "helper refund A").run_id
    waiting = run(deployment, "support", "refund B")
    queued = client.start("support", "queued").run_id
    deployment.step()
    ids = [f"{parent}:d1", waiting.run_id, queued, client.start("support", "undecided").run_id]
    # Nothing that this release could read.
    sql("""UPDATE outlast.runs SET version = version + 1, state = '{"limits": 1}' WHERE id = ANY (%s)""", ids)

    before, steps = everything(sql), [*deployment.steps]
    assert {refusal_of(client.steer, id, "and then") for id in ids} == {(503, "newer_format")}
    deployment.advance(120)
    assert (everything(sql), deployment.steps) == (before, steps)

    client.approve(waiting.run_id, waiting.approvals[0].signal)
    assert [*client.events(waiting.run_id)][-1].decision == "approve"
    assert {client.cancel(id).status for id in ids} == {"cancelled"}
    assert (
        sql("SELECT version, state FROM outlast.runs WHERE id = ANY (%s)", ids)
        == [(FORMAT_VERSION + 1, {"limits": 1})] * 4
    )
    assert [each.stop for each in client.wait(parent).delegations] == ["cancelled"]


def test_a_cancel_does_not_fold_a_child_in_a_later_format(app, sql):
    deployment = app()
    child = run(deployment, "lead", "helper refund A").run_id + ":d1"
    deployment.client.steer(child, "undecided")
    set_format(sql, child)
    before = state_of(sql, child)

    assert deployment.client.cancel(child).status == "cancelled"
    assert state_of(sql, child) == before


def test_a_step_in_flight_is_recorded_but_not_decided_on_once_its_run_is_in_a_later_format(app, sql):
    def change_the_run():
        deployment.client.steer(id, "and then")
        set_format(sql, id)

    deployment = app()
    deployment.during["lookup A"] = change_the_run
    id = deployment.client.start("support", "lookup A").run_id
    deployment.drain()
    assert [event.type for event in deployment.client.events(id)][-2:] == ["steered", "tool_completed"]
    assert sql("SELECT name FROM outlast.tasks") == [("decide",)]


def test_mail_in_a_later_format_waits_and_the_run_can_be_cancelled(app, sql, caplog):
    deployment = app()
    parent = run(deployment, "lead", "helper refund A").run_id
    deployment.client.cancel(f"{parent}:d1")
    assert len(sql("UPDATE outlast.tasks SET version = version + 1 WHERE type = 'mail' RETURNING name")) == 1

    before = everything(sql)
    deployment.advance(120)
    assert everything(sql) == before
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
    assert deployment.client.cancel(parent).status == "cancelled"


def test_a_named_agent_in_a_later_format_refuses_what_it_would_have_to_decide_on(app, sql):
    deployment = app()
    client = deployment.client
    client.send(AGENT, "first")
    set_format(sql, id := client.wait_for_agent(AGENT).incarnation)

    before = everything(sql)
    assert refusal_of(client.send, AGENT, "second", id="2") == (503, "newer_format")
    assert refusal_of(client.control, AGENT, "pause") == (503, "newer_format")
    assert everything(sql) == before

    set_format(sql, id, FORMAT_VERSION)  # as if the retry reached the later release
    client.send(AGENT, "second", id="2")
    assert client.wait_for_agent(AGENT).last_answer == "re: second"


def test_a_steering_message_that_an_agent_has_taken_is_acknowledged_although_its_op_is_in_a_later_format(app, sql):
    client = app().client
    client.send(AGENT, "refund A")
    set_format(sql, client.wait_for_agent(AGENT).run_id)

    client.send(AGENT, "and then", urgency="steer")  # after a 503, a retry with no id would be held twice
    assert [message.input for message in client.inbox(AGENT)] == ["refund A", "and then"]


def test_an_agent_in_a_later_format_does_not_keep_the_sweeper_from_the_others(app, sql):
    deployment = app()
    client = deployment.client
    for agent in (AGENT, "support/b"):
        client.control(agent, "set_heartbeat", heartbeat="profile")
    set_format(sql, client.agent(AGENT).incarnation)
    sql("""UPDATE outlast.manifest SET body = jsonb_set(body::jsonb, '{kinds,support,heartbeat}', '{"every": 600}')""")

    sweeper.handle(deployment._engine)
    assert [agent.wake_reason for agent in client.agents()] == [None, "tick"]


def test_a_run_does_not_give_up_on_a_durable_peer_in_a_later_format(app, sql):
    deployment = app()
    client = deployment.client
    set_format(sql, peer := client.control("support/far", "set_heartbeat", heartbeat="off").incarnation)
    id = client.start("lead", "far question").run_id
    deployment.advance(300)

    set_format(sql, peer, FORMAT_VERSION)  # as if the later release's workers had arrived
    assert [(each.stop, each.refusal) for each in client.wait(id).delegations] == [("completed", None)]


# Defaults


def bounds_in(value, where):
    """Every `limits` and `mandate` in it, at any depth."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if key in ("limits", "mandate") and isinstance(part, dict):
                yield f"{where}.{key}", part
            yield from bounds_in(part, f"{where}.{key}")


def bounds_as_read(engine, sql):
    for (id,) in sql("SELECT id FROM outlast.runs"):
        run = runs.find(engine, id)
        yield from bounds_in(run.state, f"{run.purpose} state")
        for event in history.read(engine, id, 0, run.sequence):
            yield from bounds_in(event.data, f"{run.purpose} {event.type} data")
            yield from bounds_in(history.payload_of(engine, id, event), f"{run.purpose} {event.type} payload")


def incomplete(bounds, limits):
    """Where a field of a mandate or of these `limits` is left to its default."""

    def is_whole(where, stored):
        if where.endswith("mandate"):
            return stored.keys() >= MANDATE_FIELDS
        return stored.keys() >= limits.keys() and stored["usage_limits"].keys() >= limits["usage_limits"].keys()

    return sorted({where for where, stored in bounds if not is_whole(where, stored)})


def test_all_limits_and_mandates_are_stored_with_their_defaults(app, sql):
    deployment = app(memory=True, episodes=True)
    client, scorer = deployment.client, {"id": "exact_match", "target": "re: hello"}
    client.set_policy("support", "sampling", strategies=["best_of_n"])
    client.send("support/far", "hello")
    source = run(deployment, "support", "hello", answer_check={"scorer": scorer}).run_id
    client.fork(run(deployment, "lead", "helper hello").run_id, "far hello")
    client.sample("support", "hello", "best_of_n", 1, scorer=scorer)
    client.evaluate(source)
    client.probe(source, {})
    client.refine("support", [source], k=1)
    client.start_pass("support/far")
    deployment.drain()

    bounds = [*bounds_as_read(deployment._engine, sql)]
    purposes = {"agent", "score", "sample", "draw", "evaluate", "replay", "probe", "refine", "stage", "pass"}
    assert {where.split()[0] for where, _ in bounds} >= purposes
    assert incomplete(bounds, Limits().model_dump()) == []


def test_the_mandate_that_a_caller_sends_is_stored_with_its_defaults(app, sql):
    deployment = app()
    deployment.client.start("lead", "hello", mandate={"peers": ["helper"]})

    bounds = dict(bounds_as_read(deployment._engine, sql))
    assert bounds["agent run_started payload.mandate"].keys() >= MANDATE_FIELDS


def test_the_mandate_in_a_task_of_format_1_is_read_with_format_1s_defaults():
    task = upgrades.upgrade_payload("run_started", {"input": "hello", "mandate": {"peers": ["helper"]}}, 1)
    assert task["mandate"].keys() >= MANDATE_FIELDS


def test_all_that_format_1_stored_is_read_with_format_1s_defaults(outlast_database, sql):
    with psycopg.connect(outlast_database, autocommit=True) as connection:
        connection.execute((DUMPS / "format-1.dump").read_bytes())
    with closing(Deployment(build(print), outlast_database)) as deployment:
        blobs = json.loads((DUMPS / "format-1.json").read_text())["blobs"]
        deployment._cloud.blobs |= {key: b64decode(data) for key, data in blobs.items()}
        bounds = [*bounds_as_read(deployment._engine, sql)]

    assert {"sample run_started payload.draw.limits", "agent state.facts.peers.helper.mandate"} <= dict(bounds).keys()
    assert incomplete(bounds, FORMAT_1_LIMITS) == []


def test_the_upgrade_fills_in_format_1s_defaults_and_keeps_what_was_given():
    given = {
        "limits": {"max_steps": 2, "usage_limits": {"request_limit": None}},
        "facts": {"mandate": {"max_depth": 1}},
    }
    usage = FORMAT_1_LIMITS["usage_limits"] | {"request_limit": None}
    mandate = {"max_depth": 1, "max_delegations": 16, "peers": [], "tools": None, "models": None, "read_only": False}

    assert upgrade({"limits": {}}, 1) == {"limits": FORMAT_1_LIMITS}
    assert upgrade(given, 1) == {
        "limits": FORMAT_1_LIMITS | {"max_steps": 2, "usage_limits": usage},
        "facts": {"mandate": mandate},
    }
    assert upgrade(given, 2) == given


def test_the_upgrade_does_not_read_todays_defaults():
    with patch.dict(sys.modules, {"outlast.loop.limits": None}):  # importing it now fails
        alone = runpy.run_path(upgrades.__file__)["upgrade"]
        assert alone({"limits": {}}, 1) == {"limits": FORMAT_1_LIMITS}


def test_a_rejected_answer_that_format_1_noted_is_not_delivered(deploy, sql):
    delivered = []
    deployment = deploy(Script("wrong").agent(), deliver=lambda delivery: delivered.append(delivery.text))
    check = {"scorer": {"id": "exact_match", "target": "right"}}
    run_id = deployment.client.start("support", "hi", answer_check=check).run_id
    step_until(deployment, lambda: len([*deployment.client.tree(run_id)]) == 2)
    [turn] = [event.sequence for event in deployment.client.events(run_id) if event.type == "turn_completed"]
    noted = "jsonb_set(state::jsonb, '{facts,last_turn}', %s::text::jsonb)"
    sql(f"UPDATE outlast.runs SET state = {noted}, version = 1 WHERE id = %s", turn, run_id)
    deployment.advance(60)

    assert (deployment.client.get(run_id).stop, delivered) == ("answer_rejected", [""])
