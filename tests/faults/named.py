"""A named agent in the simulation: what it is, what its users do, and what must hold of it."""

import secrets
from collections import Counter
from datetime import timedelta
from itertools import pairwise

from pydantic_ai import Agent, ModelResponse, RequestUsage, RunContext, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from outlast import current_call
from outlast.engine import runs
from outlast.features.agents import directory
from outlast.features.agents.window import window_of
from outlast.features.memory import scope_of_agent, store
from outlast.loop.limits import Limits
from outlast.loop.transcript import Transcripts
from tests.faults.agent import CLAIMS, deps_of
from tests.faults.invariants import (
    Record,
    history_folds_to_the_stored_state,
    no_task_is_left,
    parts_in,
    recorded_writes_stand,
    require,
)
from tests.faults.users import after_steps, post

EVERY, DELAY, TICKS = 1200, 120, 2
RACES = ("message steered an op", "op interrupted", "follow-up ran", "tick ran", "op resumed")


def add_to(harness, note, inside):
    async def respond(messages, info):
        await inside("model")
        said = [part.content for part in messages[-1].parts if isinstance(part, UserPromptPart)]
        calls = [ToolCallPart("memory", {"action": "add", "content": text}) for text in said if "remember" in text]
        calls += [ToolCallPart("write", {}, text) for text in said if text.startswith("write")]
        if any(text.startswith("book") for text in said):
            calls.append(ToolCallPart("schedule_followup", {"prompt": "again", "delay_minutes": DELAY / 60}))
        return ModelResponse(calls or [TextPart("done")], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def write(context: RunContext) -> str:
        nonce, tag = secrets.token_hex(8), current_call().agent
        note({"what": "wrote", "tag": tag, "step": context.tool_call_id, "nonce": nonce, "claimed": CLAIMS[-1]})
        return nonce

    def deliver(delivery):
        note({"what": "delivered", "tag": delivery.agent, "key": delivery.key})

    harness.add(
        Agent(FunctionModel(respond), name="named", tools=[write]),
        deps=deps_of(inside),
        outage_timeout=30,  # so that it parks
        followups=True,
        memory=True,
        episodes={"trigger": 99},
        deliver=deliver,
    )


def a_named_agent(world, tag):
    rng, path = world.rng, f"/v1/agents/named/{tag}"

    def send(route, body):
        def answered(status, reply):
            require(status in (200, 202), reply)
            world.journal.append({"what": body.get("action", "sent"), "tag": f"named/{tag}", "id": body["id"]})
            if body["id"] == "pause":
                world.after(rng.choice((0, 100)), send, "controls", {"action": "resume", "id": "resume"})
            elif body["id"] == "beat":
                world.watchers.append(stop_the_heartbeat)
            elif body["id"] == "first" and rng.random() < 0.3:
                world.after(0, send, "controls", {"action": "pause", "id": "pause"})

        post(world, f"{path}/{route}", body, answered)

    def stop_the_heartbeat():
        ticks = b"""SELECT FROM outlast.runs JOIN outlast.agents ON run_id = parent
            WHERE name = %(name)s AND state->'facts'->'op'->>'cause' = 'tick'"""
        if len(world.simulator.database.all(ticks, name=tag)) >= TICKS:
            world.watchers.remove(stop_the_heartbeat)
            world.after(0, send, "controls", {"action": "set_heartbeat", "heartbeat": "off", "id": "off"})

    for number, id in enumerate(["first", *rng.choices("abc", k=rng.randrange(3))]):  # an id may come twice
        input = f"{rng.choice(('hello', 'book', 'remember', 'write', 'write'))} {id}"
        body = {"id": id, "input": input, "urgency": rng.choice(("queue", "steer", "steer", "interrupt"))}
        after_steps(world, number and rng.randrange(10), send, "messages", body)
    if rng.random() < 0.3:  # likely in the middle of an op
        world.outages.plan(*rng.choice((("provider", 1), ("key", 1), ("deps", 2))))
    if rng.random() < 0.25:
        world.after(0, send, "controls", {"action": "set_heartbeat", "heartbeat": {"every": EVERY}, "id": "beat"})


def check_agents(engine, journal):
    counts = Counter()
    for run in runs.newest(engine, "agent", 100, runs.Filters(kind="named")):
        life = Life(engine, run, journal)
        for check in CHECKS:
            check(life)
        counts.update(
            {
                "message steered an op": sum(map(len, life.steers)),
                "op interrupted": sum(op.stop == "interrupted" for op in life.ops),
                "follow-up ran": len(life.caused_by("followup")),
                "op resumed": sum("resumes" in facts(op)["op"] for op in life.ops),
                "tick ran": len(life.caused_by("tick")),
            }
        )
    return +counts


def facts(op):
    return op.state["facts"]


class Life(Record):
    def __init__(self, engine, run, journal):
        super().__init__(engine, run)
        self.agent = directory.get(engine, run.id)
        self.journal = [entry for entry in journal if entry["tag"] == self.agent.address]
        self.ops = runs.newest(engine, "loop", 1000, runs.Filters(thread_id=run.id))[::-1]
        self.steers = [carried_steers(Record(engine, op)) for op in self.ops]
        holder = f"{run.id}:{self.agent.state.kept.get('transcript')}"
        self.conversation = (
            window_of(*found, 1000, Limits(max_request_bytes=0)) if (found := Transcripts(engine).find(holder)) else []
        )

    def caused_by(self, cause):
        return [op for op in self.ops if facts(op)["op"]["cause"] == cause and not parked(op)]


def carried_steers(op):
    carried = sum(event.data.get("steers", 0) for event in op.of_type("turn_completed"))
    return [event.data["id"] for event in op.of_type("steered")][:carried]


def first_runs(ops):
    """The ops that took a message: not those that went on from another, or that put theirs back."""
    new = [op for op in ops if facts(op)["op"]["cause"] == "message" and "resumes" not in facts(op)["op"]]
    return [facts(op)["op"]["message"] for op in new if op.state.get("turns") or not parked(op)]


def parked(op):
    """Whether it parked its agent, so that a later op stands for it."""
    could_not_begin = op.status == "failed" and not op.state.get("prepared")
    return facts(op)["op"]["cause"] != "tick" and (facts(op).get("blocked") or could_not_begin)


def no_acknowledged_message_is_lost(life):
    said = [part["content"].split()[-1] for part in parts_in(life.conversation, "user-prompt")]
    held = [message.id for message in life.agent.state.held]
    for id in {entry["id"] for entry in life.noted("sent")}:
        require([*said, *held].count(id) == 1, "a message was lost or repeated", id, said)


def no_finished_write_is_forgotten(life):
    recorded_writes_stand([Record(life.engine, op) for op in life.ops], life.conversation, life.noted("wrote"))


def each_acknowledged_message_runs_once(life):
    ran = first_runs(life.ops) + [id for ids in life.steers for id in ids]
    require(sorted(ran) == sorted({entry["id"] for entry in life.noted("sent")}), "messages", ran, life.journal)
    require(life.agent.state.status == "idle", life.agent.state)


def ops_never_overlap(life):
    ends = [e for e in life.of_type("child_changed") if e.data["status"] not in ("running", "suspended")]
    starts = life.of_type("child_started")
    require(len(starts) == len(ends) == len(life.ops) and all(op.ended_at for op in life.ops), "ops", starts, ends)
    require(all(end.sequence < start.sequence for end, start in zip(ends, starts[1:], strict=False)), "ops overlap")
    require(all(one.ended_at <= two.created_at for one, two in pairwise(life.ops)), "ops overlap")


def each_wake_happens_once_and_never_early(life):
    booked = {op.id.rpartition(":")[2]: op for op in life.ops if op.status == "completed" and facts(op).get("booking")}
    woken = {facts(op)["op"]["from"]["booking"]: op for op in life.caused_by("followup")}
    # A later booking replaces one that has not fired.
    require(len(woken) == len(life.caused_by("followup")) and {*[*booked][-1:]} <= woken.keys(), "follow-ups", woken)
    require(all(op.created_at >= booked[name].ended_at + timedelta(seconds=DELAY) for name, op in woken.items()))
    ticks = life.caused_by("tick")
    require(len(ticks) >= TICKS if life.noted("set_heartbeat") else not ticks, "ticks", ticks)
    require(all(two.created_at >= one.ended_at + timedelta(seconds=EVERY) for one, two in pairwise(ticks)), ticks)


def each_answer_is_delivered_and_is_one_episode(life):
    answered = [op for op in life.ops if op.status == "completed"]
    require({f"{op.id}:1" for op in answered} <= {entry["key"] for entry in life.noted("delivered")}, "deliveries")
    memory = store.find(life.engine, store.Scope(None, scope_of_agent(life.agent.address)))
    episodes = [row["run_id"] for row in store.episodes(life.engine, memory, 100)] if memory else []
    wanted = [op.id for op in life.caused_by("message") if op.status != "failed"]
    require(len(episodes) + len(life.of_type("task_abandoned")) == len(wanted) and {*episodes} <= {*wanted}, episodes)


CHECKS = (
    no_acknowledged_message_is_lost,
    no_finished_write_is_forgotten,
    each_acknowledged_message_runs_once,
    ops_never_overlap,
    each_wake_happens_once_and_never_early,
    each_answer_is_delivered_and_is_one_episode,
    history_folds_to_the_stored_state,
    no_task_is_left,
)
