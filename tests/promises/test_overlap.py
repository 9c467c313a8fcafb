"""The released code and today's serve one database during a deploy, and nothing is lost."""

import random
from contextlib import closing

import pytest

from outlast import ApiError
from outlast.engine.workflow import FORMAT_VERSION
from outlast.schema.upgrades import upgrade
from tests.promises.overlap import NEW, OLD, Overlap, ReleaseRaised, released_functions
from tests.promises.rows import add_later_fields, everything, lacking_later_fields, spent_attempts, state_of

pytestmark = pytest.mark.slow
chained_or_not = pytest.mark.parametrize("chain", [False, True], ids=["unchained", "chained"])
AGENT = "support/a"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with released_functions(tmp_path_factory.mktemp("release")) as call:
        yield call


@pytest.fixture
def chain():
    return False


@pytest.fixture
def overlap(release, outlast_database, chain):
    with closing(Overlap(release, outlast_database, chain=chain)) as overlap:
        yield overlap


def approve_all(client):
    return [client.approve(approval.run_id, approval.signal) for approval in list(client.approvals())]


def finish(overlap, sql, *releases):
    """Run everything to its end, and check what must hold of any overlap."""
    overlap.drain(*releases)
    for _ in range(20):  # the sweeper's longest pause is 15 minutes
        while approve_all(overlap.new):
            overlap.drain(*releases)
        if not sql("SELECT 1 FROM outlast.tasks WHERE name <> 'timer:woke'"):
            break
        overlap.advance(1, *releases)
    assert sql("SELECT id FROM outlast.runs WHERE workflow <> 'agent' AND ended_at IS NULL OR status = 'failed'") == []
    assert spent_attempts(sql) == []
    assert sorted(overlap.steps) == sorted({*overlap.steps})


def formats(sql, *run_ids):
    return [sql("SELECT version FROM outlast.runs WHERE id = %s", id)[0][0] for id in run_ids]


def said(messages):
    return [part["content"] for message in messages for part in message["parts"] if part["part_kind"] == "user-prompt"]


def unavailable(call, *arguments, **options):
    with pytest.raises(ApiError) as refusal:
        call(*arguments, **options)
    return refusal.value.status == 503


def test_the_upgrade_supplies_the_defaults_that_the_release_had(release):
    defaults, upgraded = release(None, "defaults"), upgrade({"limits": {}, "mandate": {}}, 1)
    assert upgraded["limits"].items() >= defaults["limits"].items()
    assert {"chain": [], "flow_labels": []} | upgraded["mandate"] == defaults["mandate"]  # those two are no bounds


def start_run(client, order):
    id = client.start("support", f"refund {order}").run_id
    return id, lambda client: client.get(id).output == f"re: refund {order}"


def start_delegation(client, order):
    id = client.start("lead", f"helper refund {order}").run_id
    return id, lambda client: [each.stop for each in client.get(id).delegations] == ["completed"]


def start_sample(client, order):
    scorer = {"id": "exact_match", "target": f"re: refund {order}"}
    id = client.sample("support", f"refund {order}", "best_of_n", 1, scorer=scorer).run_id
    return id, lambda client: client.get(id).output["selected"]["verdict"]["score"] == 1


def start_agent(client, order):
    inputs = [f"refund {order}", f"held {order}"]
    for input in inputs:
        client.send(f"support/{order}", input)
    id = client.agent(f"support/{order}").incarnation
    return f"{id}:s2", lambda client: said(client.agent_messages(f"support/{order}")) == inputs


# The gap is odd, so that some are caught before a decision and some before an activity.
@pytest.mark.parametrize(("start", "gap"), [(start_run, 1), (start_delegation, 3), (start_sample, 3), (start_agent, 3)])
def test_work_that_the_deploy_catches_at_each_stage_finishes(overlap, sql, start, gap):
    overlap.old.set_policy("support", "sampling", strategies=["best_of_n"], draw_effects=["write"])
    started = []
    # Each is `gap` steps behind the last, until the first has ended.
    while not (started and sql("SELECT 1 FROM outlast.runs WHERE id = %s AND ended_at IS NOT NULL", started[0][0])):
        for _ in range(gap):
            if not approve_all(overlap.old):
                overlap.step(OLD)
        started.append(start(overlap.old, len(started)))

    overlap.deploy()
    overlap.step(OLD)  # the schema is migrated before any function is replaced
    started.append(start(overlap.old, len(started)))
    assert (sql("SELECT DISTINCT version FROM outlast.runs"), overlap.failed) == ([(1,)], [])
    overlap.step(NEW)
    finish(overlap, sql, OLD, NEW)  # the release has the first try at every message

    assert [id for id, is_right in started if not is_right(overlap.new)] == []
    assert {f"refund {order}" for order in range(len(started))} <= {*overlap.steps}


@chained_or_not
def test_a_released_parent_waits_for_todays_code_to_take_in_its_childs_report(overlap, sql):
    parent = overlap.old.start("lead", "helper refund A").run_id
    overlap.drain(OLD)
    overlap.deploy()
    approve_all(overlap.new)
    overlap.drain(NEW, only=":d1")
    assert overlap.old.get(child := f"{parent}:d1").output == "re: refund A"
    assert formats(sql, parent, child) == [1, FORMAT_VERSION]

    before = everything(sql)
    overlap.advance(8, OLD)  # more tries than would stall a run
    assert len(overlap.failed) > 5
    assert everything(sql) == before

    finish(overlap, sql, NEW)
    assert [(each.stop, each.usage.input_tokens) for each in overlap.new.get(parent).delegations] == [("completed", 14)]


@chained_or_not
def test_a_released_child_reports_to_a_parent_that_todays_code_has_changed(overlap, sql):
    parent = overlap.old.start("lead", "helper refund A").run_id
    overlap.drain(OLD)
    overlap.deploy()
    overlap.new.steer(parent, "and then")
    approve_all(overlap.old)
    overlap.drain(OLD)
    assert overlap.new.get(child := f"{parent}:d1").output == "re: refund A"
    assert formats(sql, parent, child) == [FORMAT_VERSION, 1]

    finish(overlap, sql, NEW)
    run = overlap.new.get(parent)
    assert (run.output, [each.stop for each in run.delegations]) == ("re: and then", ["completed"])
    assert state_of(sql, parent)["facts"]["mandate"]["max_delegations"] == 15


def test_todays_code_gives_a_released_parents_child_the_limits_that_the_release_would(overlap, sql):
    whole = overlap.old.start("lead", "helper lookup A").run_id
    overlap.drain(OLD)
    caught = overlap.old.start("lead", "helper lookup B").run_id
    while "turn 0 of helper lookup B" not in overlap.steps:
        assert overlap.step(OLD)
    overlap.deploy()
    finish(overlap, sql, NEW)

    theirs, ours = (state_of(sql, f"{id}:d1")["limits"] for id in (whole, caught))
    assert theirs == {"max_steps": 5, "approval_timeout": 7200}  # the peer's own, and its parent's
    assert ours == upgrade({"limits": theirs}, 1)["limits"]


def test_a_named_agent_keeps_every_message_that_either_api_acknowledged(overlap, sql):
    inputs = ["refund A", random.Random(0).randbytes(100_000).hex(), "third", "fourth"]  # one goes to the bucket
    for input in inputs[:2]:
        overlap.old.send(AGENT, input)
    overlap.drain(OLD)
    assert overlap.blobs
    overlap.deploy()
    overlap.old.send(AGENT, inputs[2])
    overlap.new.send(AGENT, inputs[3])
    id = overlap.new.agent(AGENT).incarnation
    add_later_fields(sql, id, "", "op", "held.2")

    before = everything(sql)
    assert unavailable(overlap.old.send, AGENT, "fifth", id="5")
    assert unavailable(overlap.old.control, AGENT, "pause")
    assert [message.input for message in overlap.old.inbox(AGENT)] == inputs
    assert everything(sql) == before

    overlap.new.send(AGENT, "fifth", id="5")  # the client's retry
    approve_all(overlap.old)
    overlap.drain(OLD)  # the op is still the release's, but the agent is not
    assert overlap.new.get(f"{id}:s1").status == "completed"
    assert lacking_later_fields(sql, id, "", "op", "held.2") == []
    finish(overlap, sql, OLD, NEW)
    assert said(overlap.new.agent_messages(AGENT)) == [*inputs, "fifth"]
    assert said(overlap.old.agent_messages(AGENT)) == ["fifth"]  # the release cannot follow an op's passages


def test_released_functions_leave_todays_work_alone(overlap, sql):
    overlap.deploy()
    overlap.new.set_policy("support", "sampling", strategies=["best_of_n"], draw_effects=["write"])
    started = [start_sample(overlap.new, "sample"), start_agent(overlap.new, "agent")]
    for order in range(4):
        overlap.step(NEW)
        started.append(start_run(overlap.new, order))
    decided = [id for (id,) in sql("SELECT id FROM outlast.runs WHERE json_typeof(state) = 'object'")]
    for id in decided:
        add_later_fields(sql, id, "")
    assert {queue for (queue,) in sql("SELECT queue FROM outlast.tasks")} == {"workflow", "model", "tool"}

    before, steps = everything(sql), [*overlap.steps]
    overlap.drain(OLD)
    overlap.chain = True
    overlap.advance(2, OLD)  # its sweeper offers each task again
    assert (everything(sql), overlap.steps, overlap.failed) == (before, steps, [])

    overlap.clock.set(sql("SELECT max(sweep_at) FROM outlast.tasks WHERE due_at <= outlast.now()")[0][0])
    overlap.sweep(OLD)  # what the release dropped, its own sweeper sends again
    overlap.drain(NEW)
    assert sql("SELECT name FROM outlast.tasks WHERE due_at <= outlast.now()") == []
    finish(overlap, sql, NEW)
    assert [id for id, is_right in started if not is_right(overlap.new)] == []
    assert [id for id in decided if lacking_later_fields(sql, id, "")] == []


def test_the_released_api_serves_todays_runs_and_drops_no_field(overlap, sql):
    overlap.deploy()
    old, new, paths = overlap.old, overlap.new, ("", "limits", "calls.0")
    ended = new.start("lead", "helper lookup A")
    steered, cancelled = (new.start("support", f"refund {order}").run_id for order in "BC")
    overlap.drain(NEW)
    for id in (steered, cancelled):
        add_later_fields(sql, id, *paths)
    for id in (ended.run_id, steered):
        added = {"approvals": {"__all__": {"tool_call_id", "position"}}}
        assert old.get(id).model_dump(exclude=added) == new.get(id).model_dump(exclude=added)
        assert old.messages(id) == new.messages(id)
        assert [event.type for event in old.events(id)] == [event.type for event in new.events(id)]

    old.steer(steered, "and then")
    assert old.cancel(cancelled).status == "cancelled"
    approve_all(old)
    assert [lacking_later_fields(sql, id, *paths) for id in (steered, cancelled)] == [[], []]

    copies = [old.fork(ended.run_id, "helper forked"), old.start("lead", "next", thread_id=ended.thread_id)]
    overlap.drain(OLD)
    assert [old.get(run.run_id).output for run in copies] == ["re: helper forked", "re: next"]
    finish(overlap, sql, NEW)
    assert new.get(steered).output == "re: and then"
    assert [step for step in overlap.steps if step.startswith("refund")] == ["refund B"]


@pytest.mark.parametrize("undecided", [False, True], ids=["decided", "undecided"])
def test_the_released_api_cancels_todays_child_without_rewriting_its_state(overlap, sql, undecided):
    overlap.deploy()
    parent = overlap.new.start("lead", "helper refund A").run_id
    overlap.drain(NEW)
    add_later_fields(sql, child := f"{parent}:d1", "", "limits")
    if undecided:
        overlap.new.steer(child, "and then")
    before = state_of(sql, child)

    try:
        overlap.old.cancel(child)
    except ApiError as error:
        assert error.status == 503
    assert state_of(sql, child) == before

    overlap.new.cancel(child)
    finish(overlap, sql, NEW)
    assert [each.stop for each in overlap.new.get(parent).delegations] == ["cancelled"]


@chained_or_not
def test_a_released_worker_records_its_step_although_todays_api_has_changed_the_run(overlap, sql):
    overlap.deploy()
    ids = {}

    def steer(order):
        overlap.new.steer(ids[order], f"after {order}")
        add_later_fields(sql, ids[order], "", "limits")

    for order, step in {"A": "turn 0 of lookup A", "B": "lookup B", "C": "turn 1 of lookup C"}.items():
        ids[order] = overlap.old.start("support", f"lookup {order}").run_id
        overlap.during[step] = lambda order=order: steer(order)
    overlap.drain(OLD)

    assert (overlap.during, overlap.failed) == ({}, [])
    last = [[*overlap.new.events(id)][-1].type for id in ids.values()]
    assert last == ["turn_completed", "tool_completed", "answered"]
    finish(overlap, sql, NEW)
    assert [overlap.new.get(id).output for id in ids.values()] == [f"re: after {order}" for order in ids]
    assert [lacking_later_fields(sql, id, "", "limits") for id in ids.values()] == [[]] * 3


def test_a_released_worker_does_not_give_up_on_a_durable_peer_that_todays_code_has_changed(overlap, sql):
    overlap.old.send("support/far", "hello")
    overlap.drain(OLD)
    overlap.deploy()
    overlap.new.send("support/far", "hello again")
    overlap.drain(NEW)
    asker = overlap.old.start("lead", "far question").run_id
    overlap.drain(OLD)
    overlap.advance(5, OLD)  # the workers are the last functions to be replaced

    overlap.advance(2, NEW)
    assert [(each.stop, each.refusal) for each in overlap.new.get(asker).delegations] == [("completed", None)]
    assert overlap.steps.count("turn 0 of question") == 1


def test_the_release_works_from_the_manifest_that_todays_code_published(overlap, sql):
    features = dict.fromkeys(("memory", "episodes", "followups", "workspace", "context_reset", "mandate"), True)
    overlap.deploy(max_steps=3, usage_limits={"cost_limit": "0.5"}, heartbeat={"every": 600}, mesh="desk", **features)
    id = overlap.old.start("support", "lookup A").run_id
    overlap.old.send(AGENT, "hello")
    overlap.sweep(OLD)

    assert next(overlap.old.events(id)).limits == {"max_steps": 3, "usage_limits": {"cost_limit": "0.5"}}
    assert overlap.old.agent(AGENT).mesh == "desk"
    finish(overlap, sql, NEW)
    assert (overlap.new.get(id).output, overlap.new.agent(AGENT).last_answer) == ("re: lookup A", "re: hello")


def test_a_released_sweeper_leaves_the_retiming_of_todays_agent_to_todays(overlap, sql):
    overlap.deploy()
    overlap.new.send(AGENT, "hello")
    overlap.drain(NEW)
    add_later_fields(sql, id := overlap.new.agent(AGENT).incarnation, "")
    # As a deploy publishes it, with the rest left to the sweeper.
    sql("""UPDATE outlast.manifest SET body = jsonb_set(body::jsonb, '{kinds,support,heartbeat}', '{"every": 600}')""")

    before = everything(sql)
    with pytest.raises(ReleaseRaised, match="newer format"):
        overlap.sweep(OLD)
    assert everything(sql) == before

    overlap.sweep(NEW)
    assert overlap.new.agent(AGENT).wake_reason == "tick"
    assert lacking_later_fields(sql, id, "") == []
