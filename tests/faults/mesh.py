"""Trees and durable peers in the simulation: what they are, what their users do, and what must hold of them."""

import json
from collections import Counter

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from outlast.engine import runs
from outlast.loop.transcript import Transcripts
from tests.faults.agent import CLAIMS
from tests.faults.invariants import Record, history_folds_to_the_stored_state, no_task_is_left, require
from tests.faults.named import first_runs
from tests.faults.users import after_steps, post

RACES = ("child answered", "child cancelled", "tree erased", "peer answered", "deadlock refused")
_PEERS = {"lead": ["hand", "foot"], "hand": ["foot"], "foot": [], "pal": ["left", "right"]}


def add_to(harness, inside):
    """An input is JSON: a list of whom to delegate to, each with its own input."""

    async def respond(messages, info):
        await inside("model")
        last = messages[-1].parts[-1]
        plan = json.loads(last.content) if isinstance(last, UserPromptPart) else []
        calls = [ToolCallPart("delegate", {"agent": name, "task": json.dumps(task)}) for name, task in plan]
        return ModelResponse(calls or [TextPart(CLAIMS[-1][3])], usage=RequestUsage(input_tokens=1, output_tokens=1))

    for kind, peers in _PEERS.items():
        harness.add(Agent(FunctionModel(respond), name=kind), mandate={"peers": peers}, parallel_children=2, mesh="all")
    for name in _PEERS["pal"]:
        harness.peer(name, f"pal/{name}", reply_timeout=3 * 86_400)  # longer than any outage


def a_tree(world, tag):
    rng = world.rng
    plan = [["hand", [["foot", []]] * rng.randrange(2)] for _ in range(rng.choice((1, 2, 2, 3)))]

    def started(status, run):
        require(status == 201, run)
        if end := rng.choice((None, None, "cancel", "erase")):
            after_steps(world, rng.randrange(30), finish, end, run["run_id"])

    def finish(end, run_id):
        def answered(status, reply):
            require(status in (200, 202), reply)
            if end == "erase":
                world.journal.append({"what": "erased", "tag": tag, "run_id": run_id})
                world.counts["tree erased"] += 1

        path, method = (f"/v1/runs/{run_id}", "DELETE") if end == "erase" else (f"/v1/runs/{run_id}/cancel", "POST")
        post(world, path, None, answered, method=method)

    body = {"kind": "lead", "input": json.dumps(plan)}
    world.after(0, lambda: post(world, "/v1/runs", body, started, **{"idempotency-key": tag}))


def two_agents_that_ask_each_other(world, tag):
    for name, other in (("left", "right"), ("right", "left")):
        body = {"id": tag, "input": json.dumps([[other, []]])}
        after_steps(
            world, world.rng.randrange(3), post, world, f"/v1/agents/pal/{name}/messages", body, lambda *reply: None
        )


def check_trees(engine):
    counts = Counter()
    found = {run.id: run for kind in _PEERS for run in runs.newest(engine, "loop", 1000, runs.Filters(kind=kind))}
    for run in found.values():
        record, children = Record(engine, run), [each for each in found.values() if each.parent == run.id]
        require(run.ended_at and (not run.parent or runs.find(engine, run.parent)), "a run was left behind", run.id)
        require(len(children) == len(record.of_type("child_started")), "children", children)
        history_folds_to_the_stored_state(record)
        no_task_is_left(record)
        counts["child cancelled"] += bool(run.parent) and run.status == "cancelled"
        if run.status == "completed":
            counts += each_result_applies_once(record, children, found)
    for agent in runs.newest(engine, "agent", 100, runs.Filters(kind="pal")):
        received = [event.data["id"] for event in Record(engine, agent).of_type("message_received")]
        ran = first_runs(op for op in found.values() if op.parent == agent.id)
        require(sorted({*received}) == sorted(ran) and not agent.state.get("op"), "a peer's messages", received, ran)
    return +counts


def each_result_applies_once(record, children, found):
    run, counts = record.run, Counter()
    own = sum(event.data["usage"].get("requests", 0) for event in record.of_type("turn_completed", "turn_failed"))
    below = sum((child.state or {}).get("usage", {}).get("requests", 0) for child in children)
    require(run.state["usage"]["requests"] == own + below, "a child's usage counts once", run.state)
    require(not record.of_type("peer_timed_out"), "an agent hung on its peer")

    parts = [part for message in Transcripts(record.engine).of(run).closed(run) for part in message["parts"]]
    parts = parts[max(index for index, part in enumerate(parts) if part["part_kind"] == "user-prompt") :]
    answers = [part["content"]["answer"] for part in parts if part.get("outcome") == "success"]
    replied = [found[event.data["op"]] for event in record.of_type("peer_replied")]
    expected = [each.id for each in (*children[::-1], *replied) if each.status == "completed"]
    # A result is lost only with every attempt at the step that gives it.
    require([*filter(None, answers)] == expected or record.of_type("task_abandoned"), "answers", answers, expected)
    counts["child answered"] += len(children)
    counts["peer answered"] += len(replied)
    counts["deadlock refused"] += sum(event.data["verdict"] == "deadlock" for event in record.of_type("peer_refused"))
    return counts
