"""Every transition of a named agent. It starts one op at a time, each as a child run."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from outlast.engine.workflow import (
    Command,
    Event,
    Hook,
    Json,
    Record,
    Send,
    SetTimer,
    StartActivity,
    StartChild,
    Workflow,
)
from outlast.features.agents import AgentFacts, OpStart
from outlast.features.agents.options import Timing
from outlast.features.agents.state import AGENT, STATE, Held, Op, State
from outlast.features.delivery import DeliveryFacts
from outlast.features.episodes import EpisodeFacts
from outlast.features.followups import FollowupFacts
from outlast.features.kinds import OverlayFacts
from outlast.features.memory import MemoryFacts
from outlast.features.spend import SpendFacts
from outlast.features.workspace import WorkspaceFacts
from outlast.loop.limits import Limits
from outlast.loop.state import LOOP, OUTAGE, start_of
from outlast.loop.stored import LoopFacts, facts_in

EPISODE_ATTEMPTS = 3
SHORTEST_PARK_SECONDS, LONGEST_PARK_SECONDS = 60, 1800
LONGEST_SUSPICION_SECONDS = 24 * 3600

Transition: TypeAlias = tuple[State, list[Command]]


def decide(state: State | None, event: Event) -> Transition:
    if state is None:
        now = event.data["time"]
        state = State(now, now, event.data["tenant_declared"], event.data["is_schedule"])
    elif event.type not in _TRANSITIONS:
        return state, []
    state = replace(state, now=max(state.now, event.data.get("time", 0)))
    was_parked_for = state.parked_at and state.parked_for
    state, commands = _TRANSITIONS[event.type](state, event.data)
    if state.parked_at and state.parked_for != was_parked_for:  # once, however often it tries again
        commands.append(Record("parked", {"reason": state.parked_for}))
    for go_on in (_unpark, _start_due_pass, _start_next_op, _set_timer):
        state, more = go_on(state)
        commands += more
    return state, [*commands, Hook("publish_agent", _attributes(state))]


def timing_text(timing: Json | None) -> str:
    return json.dumps(timing, sort_keys=True)


def _attributes(state: State) -> Json:
    return {
        "status": state.status,
        "wake_at": state.next_wake and state.next_wake[0],
        "profile_version": state.profile_version,
        "passing": state.passing,
        "profile_timing": timing_text(state.profile_timing),
        "keep": sorted({*state.kept.values(), *(state.op.reads if state.op else ())}),
    }


# Starting


def _unpark(state: State) -> Transition:
    if not state.parked_until or state.parked_until > state.now:
        return state, []
    state = replace(state, parked_until=None)
    return _retimed(state) if state.tick_at and state.tick_at <= state.now else state, []


def _start_next_op(state: State) -> Transition:
    if state.op or state.paused or state.parked_until:
        return state, []
    name, wake = f"s{state.ops + 1}", state.next_wake
    if state.unfinished:
        op, state = replace(state.unfinished, name=name), replace(state, unfinished=None)
    elif wake and wake[0] <= state.now and not (state.held and state.held[0].goes_first):
        op = Op(name, wake[1])
        state = replace(state, followup_at=None) if op.cause == "followup" else replace(state, tick_at=None)
    elif state.held:
        op = Op(name, "message", state.held[0].id, state.held[0].asker, interrupted=state.held[0].interrupted)
        state = replace(state if op.asker else replace(state, chain=0, chain_tokens=0), held=state.held[1:])
    else:
        return state, []
    # One that goes on from an earlier op holds that one's memory.
    state = replace(state, memory_was_reset=state.memory_was_reset and op.resumes is not None)
    op = replace(op, reads=tuple(sorted({name, *state.kept.values()})), cleared=("memory",) * state.memory_was_reset)
    chain = state.chain + (op.cause == "followup" and op.resumes is None)
    state = replace(state, op=op, ops=state.ops + 1, chain=chain)
    start: OpStart = {"cause": op.cause, "message": op.message, "asker": bool(op.asker), "from": state.kept}
    if op.resumes is not None:
        start["resumes"] = op.resumes
    facts = AgentFacts(op=start) | WorkspaceFacts(workspace=state.workspace)
    if op.cause == "followup":
        facts |= FollowupFacts(chain=state.chain, chain_tokens=state.chain_tokens)
    labels = (*state.labels, *(state.workspace or {}).get("labels", ()))
    child = StartChild(name, LOOP, start_of(Limits(), facts, labels, tenant_declared=state.tenant_declared))
    return state, [child, *([Hook("interrupt_op", {"op": name})] if op.interrupted else [])]


def _set_timer(state: State) -> Transition:
    """One that is already due needs no timer: it runs when the op in its way ends."""
    at = wake[0] if (wake := state.next_wake) and wake[0] > state.now else None
    if at == state.timer_at:
        return state, []
    return replace(state, timer_at=at), [SetTimer("woke", at and at - state.now)]


def _retimed(state: State) -> State:
    timing = state.profile_timing if state.heartbeat == "profile" else state.heartbeat
    ticking = state.op and state.op.cause == "tick" and state.op.stage in ("running", "suspended")
    if ticking or not isinstance(timing, dict):
        return replace(state, tick_at=None)
    return replace(state, tick_at=Timing.model_validate(timing, extra="ignore").next_after(state.now))


# The inbox


def _message_received(state: State, data: Json) -> Transition:
    message, held = Held(data["id"], data["urgency"] == "interrupt", data.get("asker")), list(state.held)
    held.insert(sum(each.goes_first for each in held) if message.goes_first else len(held), message)
    state = replace(state, held=tuple(held), active_at=state.now)
    if not message.goes_first:
        return state, []
    held = [replace(each, interrupted=True) if each.put_back else each for each in state.held]
    op, parked_until = state.op and replace(state.op, interrupted=True), state.parked_until and state.now
    return _interrupt(replace(state, held=tuple(held), op=op, parked_until=parked_until), {})


def _interrupt(state: State, why: Json) -> Transition:
    if not state.op:
        return state if "paused" in why else replace(state, unfinished=None), []
    return state, [Hook("interrupt_op", {"op": state.op.name}), Send(f":{state.op.name}", "interrupt_requested", why)]


def _resumed(state: State, data: Json) -> Transition:
    return _unparked(replace(state, paused=False), data)


def _unparked(state: State, data: Json) -> Transition:
    op = state.op and replace(state.op, unparked=True)
    return replace(state, op=op, parked_until=state.parked_until and state.now), []


def _retry_requested(state: State, data: Json) -> Transition:
    op = state.unfinished or Op("", data["cause"], data["message"])
    return replace(state, parked_until=None, unfinished=replace(op, resumes=data["resumes"])), []


def _failing(state: State, code: str, op: str | None = None, **more: object) -> State:
    error = {"code": code, "at": state.now, "ops": state.ops, **more}
    return replace(state, error=error, kept=_without(state.kept, "error") | ({"error": op} if op else {}))


def _without(kept: dict[str, str], *parts: str) -> dict[str, str]:
    return {part: op for part, op in kept.items() if part not in parts}


def _cleared(state: State, *parts: str, **changes: Any) -> State:
    op = state.op and replace(state.op, cleared=tuple(sorted({*state.op.cleared, *parts})))
    return replace(state, op=op, kept=_without(state.kept, *parts), **changes)


def _workspace_reset(state: State, data: Json) -> Transition:
    places = [state.workspace["place"]] if state.workspace else []
    discards: list[Command] = [Hook("discard", {"place": place}) for place in places]
    discards += [_discard_snapshots(state, state.op, None)] if state.op else []
    return _cleared(state, "workspace", workspace=None, workspace_resets=state.workspace_resets + 1), discards


def _discard_snapshots(state: State, op: Op, but: str | None) -> Hook:
    return Hook("discard", {"within": f"{op.name}:w{state.workspace_resets}", "but": but})


# Finishing


def _child_changed(state: State, data: Json) -> Transition:
    op, status, report = state.op, data["status"], data | data.get("state", {})
    if status in ("running", "suspended"):
        return replace(state, op=replace(op, stage=status)) if op and op.name == report["child"] else state, []
    usage = report.get("usage", {})
    spent = usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
    state = replace(state, tokens=state.tokens + spent)
    return _op_ended(state, op, report, spent) if op and op.name == report["child"] else _pass_ended(state, report)


def _op_ended(state: State, op: Op, report: Json, spent: int) -> Transition:
    facts, status = facts_in(report), report["status"]
    if LoopFacts.of(facts).kind_is_gone:  # the sweeper gives it a timing again if a deploy brings its kind back
        state = replace(state, profile_timing=None)
    state, has_begun = _parked_by(state, op, report), report.get("turns") or report.get("rounds")
    # Nobody may have told the agent yet.
    found_paused = LoopFacts.of(facts).paused and report["stop"] == "interrupted"
    state = replace(state, paused=state.paused or (found_paused and not op.unparked))
    if (state.parked_until or (found_paused and not op.interrupted)) and not (
        has_begun or (op.resumes is not None and report.get("prepared"))
    ):
        return _put_back(_noting_failure(state, op, status), op), []
    goes_on = state.parked_until and op.cause != "tick" and not (op.interrupted or "transcript" in op.cleared)
    # A steer that no request carried is still held, and runs as a message.
    steers = AgentFacts.of(facts).steer_ids
    read = [op.message, *steers[: len(steers) - report.get("steers", 0)]]
    held = tuple(message for message in state.held if message.id not in read)
    segments = state.segments if report["stop"] == "skipped" or goes_on else state.segments + 1
    state = replace(state, op=None, held=held, segments=segments, active_at=state.now)
    state = replace(state, profile_version=OverlayFacts.of(facts).profile_version)
    state = _retimed(state) if op.cause == "tick" else state
    state, commands = _take_workspace(state, op, WorkspaceFacts.of(facts))
    commands.append(Hook("finish_messages", {"op": op.name, "ids": [id for id in read if id]}))
    commands.append(Hook("finish_controls", {"op": op.name}))
    if op.cause == "followup":
        state = replace(state, kept=_without(state.kept, "booking"))
    silent, labels = status == "completed" and DeliveryFacts.of(facts).silent, report.get("labels", [])
    unseen = op.cause == "tick" and (silent or (status == "failed" and not has_begun))
    if not (unseen or state.is_schedule or "transcript" in op.cleared):
        state = replace(state, labels=tuple(sorted({*state.labels, *labels})))
    if goes_on:
        state = replace(state, unfinished=Op("", op.cause, op.message, op.asker, resumes={}))
    elif op.asker:
        reply = {"request": op.asker["request"], "stop": report["stop"] or status, "peer_labels": labels}
        commands.append(Send(op.asker["run_id"], "peer_replied", reply | {"op": f"{op.asker['peer']}:{op.name}"}))
    if not report.get("prepared") or LoopFacts.of(facts).is_corrupt:
        return _noting_failure(state, op, status), commands
    state = _noting_failure(_keep(state, op, facts, completed=status == "completed", unseen=unseen), op, status)
    if op.cause != "tick" and not op.asker:
        state = replace(state, chain_tokens=state.chain_tokens + spent)
    if EpisodeFacts.of(facts).makes_episode and not (silent or goes_on or status == "failed"):
        episode = StartActivity(f"episode:{op.name}", "episode", "tool", EPISODE_ATTEMPTS, {"op": op.name})
        return replace(state, op=replace(op, stage="episode")), [*commands, episode]
    return state, commands


def _parked_by(state: State, op: Op, report: Json) -> State:
    """If the next op would fare no better, the inbox must wait."""
    facts, since = facts_in(report), state.parked_at or state.now
    could_not_begin = report["status"] == "failed" and op.cause != "tick" and not report.get("prepared")
    if report["stop"] == "budget_exceeded" and (until := SpendFacts.of(facts).parked_until):
        return replace(state, parked_until=state.now if op.unparked else until, parked_for="budget", parked_at=since)
    # One such failure may be its message's. A second in a row is likelier not, until that has gone on for a day.
    suspect = LoopFacts.of(facts).may_be_blocked
    is_likely = suspect and state.suspects_a_block and state.now - since < LONGEST_SUSPICION_SECONDS
    state = replace(state, suspects_a_block=suspect)
    if op.cause != "tick" and (LoopFacts.of(facts).blocked or could_not_begin or is_likely):
        pause = min(max(state.now - since, SHORTEST_PARK_SECONDS), LONGEST_PARK_SECONDS)
        return replace(state, parked_until=state.now + pause, parked_for=OUTAGE, parked_at=since)
    return replace(state, parked_at=None)


def _noting_failure(state: State, op: Op, status: str) -> State:
    return _failing(state, "op_failed", op.name, message_id=op.message) if status == "failed" else state


def _put_back(state: State, op: Op) -> State:
    """Nothing that it did counts, so it can run again."""
    if op.resumes is not None:
        again = Op("", op.cause, op.message, op.asker, resumes=op.resumes)
        return replace(state, op=None, unfinished=None if op.interrupted or "transcript" in op.cleared else again)
    if op.message:
        message = Held(op.message, goes_first=True, asker=op.asker, put_back=True, interrupted=op.interrupted)
        return replace(state, op=None, held=(message, *state.held))
    if op.cause == "followup" and "booking" in state.kept:
        return replace(state, op=None, followup_at=state.now, chain=state.chain - 1)
    return _retimed(replace(state, op=None))


def _keep(state: State, op: Op, facts: Json, *, completed: bool, unseen: bool) -> State:
    booking = FollowupFacts.of(facts).booking
    parts = {
        "transcript": not (unseen or state.is_schedule),
        "answer": completed and not unseen,
        "memory": MemoryFacts.of(facts).memory_edited,
        "booking": completed and booking,
    }
    taken = {part: op.name for part, changed in parts.items() if changed and part not in op.cleared}
    state = replace(state, kept=state.kept | taken)
    if booking and "booking" in taken:
        state = replace(state, followup_at=state.now + booking)
    if state.error and state.error["ops"] < state.ops and not unseen:
        state = replace(state, error=None, kept=_without(state.kept, "error"))
    return state


def _take_workspace(state: State, op: Op, facts: WorkspaceFacts) -> Transition:
    """A recorded change stands even if the op then failed. Whatever else the op stored goes."""
    if not facts.touched_workspace:
        return state, []
    new, old = facts.workspace, state.workspace
    if not new or new == old or new["resets"] != state.workspace_resets:
        return state, [_discard_snapshots(state, op, None)]
    older = [Hook("discard", {"place": old["place"]})] if old else []
    state = replace(state, workspace=new, kept=state.kept | {"workspace": op.name})
    return state, [*older, _discard_snapshots(state, op, new["digest"])]


# Episodes and passes


def _episode_added(state: State, data: Json) -> Transition:
    assert state.op
    count = state.episodes_since_pass + 1
    due = data.get("every") and count >= data["every"]
    return replace(state, episodes_since_pass=count, op=replace(state.op, stage="pass_due") if due else None), []


def _episode_lost(state: State, data: Json) -> Transition:
    return replace(_failing(state, "episode_lost"), op=None), []


def _start_due_pass(state: State) -> Transition:
    if not (state.op and state.op.stage == "pass_due") or state.passing:
        return state, []
    return _start_pass(replace(state, op=replace(state.op, stage="pass")), {})


def _start_pass(state: State, data: Json) -> Transition:
    if state.passing:
        return state, []
    state = replace(state, passing=True, passes=state.passes + 1, episodes_since_pass=0)
    start = start_of(Limits(), {}, tenant_declared=state.tenant_declared)
    return state, [StartChild(f"p{state.passes}", LOOP, start, purpose="pass")]


def _pass_ended(state: State, report: Json) -> Transition:
    state = replace(state, passing=False)
    if not (state.op and state.op.stage == "pass"):
        return state, []
    if report["status"] == "failed":
        state = _failing(state, "op_failed", report["child"])
    elif refused := EpisodeFacts.of(facts_in(report)).facts_refused:
        state = _failing(state, "facts_refused", count=refused)
    return replace(state, op=None), []


def _retiming(field: str) -> Callable[[State, Json], Transition]:
    def retime(state: State, data: Json) -> Transition:
        changes: Any = {field: data["timing"]}
        state = replace(state, **changes)
        return _retimed(state) if field == "heartbeat" or state.heartbeat == "profile" else state, []

    return retime


_TRANSITIONS: dict[str, Callable[[State, Json], Transition]] = {
    "run_started": _retiming("profile_timing"),
    "profile_changed": _retiming("profile_timing"),
    "heartbeat_set": _retiming("heartbeat"),
    "message_received": _message_received,
    "message_refused": lambda state, data: (_failing(state, "inbox_full", message_id=data["id"]), []),
    "paused": lambda state, data: (replace(state, paused=True), []),
    "halted": lambda state, data: _interrupt(replace(state, paused=True), {"paused": True}),
    "unparked": _unparked,
    "retry_requested": _retry_requested,
    "resumed": _resumed,
    "memory_reset": lambda state, data: (_cleared(state, "memory", memory_was_reset=True), [Hook("reset_memory", {})]),
    # A booking is part of the conversation, and would bring its text back.
    "transcript_cleared": lambda state, data: (
        _cleared(state, "transcript", "booking", followup_at=None, unfinished=None, labels=()),
        [],
    ),
    "workspace_reset": _workspace_reset,
    "tick_requested": lambda state, data: (replace(state, tick_at=state.now), []),
    "woke": lambda state, data: (replace(state, timer_at=None), []),
    "child_changed": _child_changed,
    "episode_added": _episode_added,
    "task_abandoned": _episode_lost,
    "pass_requested": _start_pass,
}

NAMED_AGENT = Workflow(AGENT, STATE, decide, is_announced=True)
