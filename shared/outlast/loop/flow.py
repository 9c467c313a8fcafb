"""Every transition of an agent run. Pure: no I/O, no clock, and never the text of the conversation."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeAlias

from outlast.engine.workflow import Command, End, Event, Hasten, Json, OpenWait, Queue, Record, SetTimer, StartActivity
from outlast.loop.limits import Limits
from outlast.loop.state import APPROVAL, CALLS, PLACEHOLDER_BYTES, RESULT, Call, State, Waiting
from outlast.loop.stored import LoopFacts

TOOL_ATTEMPTS = 3
NOTIFY_PAUSES = (5, 30, 120, 600, 1800, 3600, 4 * 3600, 12 * 3600)
GUARD_WINDOW, GUARD_WARNS_AT, GUARD_STOPS_AT = 30, 3, 5
_ENDS_A_WAIT = ("prepared", "turn_completed", "turn_failed", "tool_completed", "approval_requested", "result_requested")

Transition: TypeAlias = tuple[State, list[Command]]
Decide: TypeAlias = Callable[[State | None, Event], Transition]  # a feature's flow wraps one in another


def decide(state: State | None, event: Event) -> Transition:
    data = event.data
    if state is None:
        state = State(Limits.model_validate(data["limits"]), data.get("facts", {}), tuple(data.get("labels", ())))
        return put_off(state, event) or _begin(state, event)
    if "facts" in data:
        state = state.noting(data["facts"])
    if data.keys() & {"usage", "unpriced", "labels"}:
        state = state.adding(data.get("usage", {}), data.get("unpriced", 0), data.get("labels", ()))
    if "waiting_for" in data:
        state = _waiting(state, event)
    elif state.waiting and event.type in _ENDS_A_WAIT:
        state = replace(state, waiting=None, postponements=0)
    transition = _TRANSITIONS.get(event.type)
    state, commands = transition(state, event) if transition else (state, [])
    return state, commands + _end_if_interrupted(state) if state.interrupted and not end_of(commands) else commands


def put_off(state: State, first: Event) -> Transition | None:
    """If it is to begin later. `start_due` then comes."""
    if "waiting_for" not in first.data:
        return None
    waiting = Waiting(first.data["waiting_for"], first.sequence, first.sequence)
    return replace(state, waiting=waiting), [SetTimer("start_due", first.data["retry_after"])]


def _waiting(state: State, event: Event) -> State:
    reason, before = event.data["waiting_for"], state.waiting
    waiting = Waiting(reason, before.first if before and before.reason == reason else event.sequence, event.sequence)
    return replace(state, waiting=waiting, postponements=state.postponements + 1)


def end_of(commands: list[Command]) -> End | None:
    return commands[-1] if commands and isinstance(commands[-1], End) else None


def _end_if_interrupted(state: State) -> list[Command]:
    """It waits for the setup, which puts the input in history, and for calls that must not be cut short."""
    running = {position: call for position, call in enumerate(state.calls) if call.status == "running"}
    if not (state.prepared and all(call.interruptible for call in running.values())):
        return []
    return [
        *(Record("call_interrupted", {"position": position}) for position in running),
        End("stopped", "interrupted"),
    ]


def is_suspended(state: State) -> bool:
    statuses = {call.status for call in state.calls}
    return "waiting" in statuses and "running" not in statuses


# Turns


def next_turn(state: State, delay: float = 0) -> Transition:
    if state.out_of_tokens:
        return state, [End("stopped", "tokens_exhausted")]
    attempts = state.limits.model_attempts - state.failed_attempts
    input = {"forecast": state.forecast} if state.forecast else {}
    queue: Queue = "tool" if LoopFacts.of(state.facts).goes_alone else "model"
    task = StartActivity(f"model:{state.model_tasks}", "model", queue, attempts, input, delay)
    return replace(state, model_tasks=state.model_tasks + 1), [task]


def _prepared(state: State, event: Event) -> Transition:
    return _begin(replace(state, prepared=True, limits=Limits.model_validate(event.data["limits"])), event)


def _begin(state: State, event: Event) -> Transition:
    """A retry begins where its source ended, which may be in a round."""
    if not (at := event.data.get("resumed")):
        return next_turn(state)
    calls = CALLS.validate_python(at["calls"])
    accepted = len([*takewhile(lambda call: call.status == "finished", calls)])
    at = at | {"calls": calls, "accepted": accepted, "steers": state.steers + at["steers"], "recent": (*at["recent"],)}
    return _advance(replace(state, **at))


def _request_sent(state: State, event: Event) -> Transition:
    data = event.data
    return replace(state, steers=state.steers - data.get("steers", 0), resets=state.resets + data.get("reset", 0)), []


def _turn_completed(state: State, event: Event) -> Transition:
    state, _ = _request_sent(state, event)
    state = replace(
        state, turns=state.turns + 1, failed_attempts=0, postponements=0, forecast=event.data.get("forecast")
    )
    if event.data.get("final"):  # `answered` or `bound_reached` is the next event
        return state, []
    if not event.data.get("calls"):
        return next_turn(state)
    state = replace(state, free_rounds=state.free_rounds + event.data.get("saving", 0))
    if state.out_of_tokens or state.rounds - state.free_rounds >= state.limits.max_steps:
        stop = "tokens_exhausted" if state.out_of_tokens else "steps_exhausted"
        return state, [Record("turn_discarded", {}), End("stopped", stop)]
    calls = CALLS.validate_python(event.data["calls"])
    room = event.data.get("room")
    if room is not None and (room := room - PLACEHOLDER_BYTES * len(calls)) < 0:
        return state, [End("stopped", "transcript_full")]
    return _advance(replace(state, rounds=state.rounds + 1, calls=calls, room=room))


def _answered(state: State, event: Event) -> Transition:
    """An answer that was written before a steer was read is not the last word."""
    return next_turn(state) if state.steers else (state, [End("completed", "completed", event.sequence)])


def _attempts_in(event: Event) -> int:
    return int(event.data.get("attempt", 1) - event.data.get("spared", 0))


def _turn_failed(state: State, event: Event) -> Transition:
    if "waiting_for" in event.data:
        return _turn_postponed(state, event)
    state = replace(state, failed_attempts=state.failed_attempts + _attempts_in(event))
    if "retry_after" not in event.data or state.failed_attempts >= state.limits.model_attempts:
        return _fail(state, event)
    return next_turn(state, delay=event.data["retry_after"])


def _turn_postponed(state: State, event: Event) -> Transition:
    """It spends no attempt. Its next claim reserves nothing ahead, since it may well have to wait again."""
    lost = _attempts_in(event) - 1
    return next_turn(
        replace(state, failed_attempts=state.failed_attempts + lost, forecast=None), delay=event.data["retry_after"]
    )


def _fail(state: State, event: Event) -> Transition:
    noted = {name: True for name in ("blocked", "may_be_blocked") if event.data.get(name)}
    return state.noting(noted), [End("failed", "failed", event.sequence)]


# Rounds


def _advance(state: State) -> Transition:
    """Accept finished calls in call order, then start what may run, or the next turn."""
    commands: list[Command] = []
    while state.accepted < len(state.calls) and state.calls[state.accepted].status == "finished":
        state, more = _accept(state)
        commands += more
        if end_of(more):
            return state, commands
    if state.interrupted:
        return state, commands
    if state.accepted == len(state.calls):
        state, more = next_turn(replace(state, calls=(), accepted=0, room=None))
        return state, commands + more

    calls = list(state.calls)
    for position in range(state.accepted, len(calls)):
        call = calls[position]
        if call.status == "finished":
            continue
        if position > state.accepted and not (call.lane and call.lane == calls[state.accepted].lane):
            break
        if call.status == "ready":
            calls[position] = replace(call, status="running")
            name = f"after:{call.signal}" if call.signal else f"tool:{state.rounds - 1}:{position}"
            commands.append(_tool_task(name, call, {"position": position}))
    return replace(state, calls=tuple(calls)), commands


def _tool_task(name: str, call: Call, input: Json, delay: float = 0) -> StartActivity:
    return StartActivity(name, "tool", "tool", 1 if call.at_most_once else TOOL_ATTEMPTS, input, delay)


def _tool_postponed(state: State, event: Event) -> Transition:
    """Its body is not running, so an interrupt need not wait for it."""
    data, name = event.data, f"again:{event.sequence}"
    if state.interrupted:
        return with_call(state, data["position"], status="ready"), []
    again = _tool_task(name, state.calls[data["position"]], data["input"], data["retry_after"])
    return with_call(state, data["position"], put_off=name), [again]


def _interrupt_requested(state: State, event: Event) -> Transition:
    """A call that was put off may be running by now. If not, it is tried at once, and sees the interrupt."""
    put_off = [call.put_off for call in state.calls if call.put_off and call.status == "running"]
    state = state.noting(LoopFacts(paused=True)) if "paused" in event.data else state
    return replace(state, interrupted=True), [Hasten(name, "tool") for name in put_off]


def _accept(state: State) -> Transition:
    call, where = state.calls[state.accepted], {"position": state.accepted}
    room = None if state.room is None else state.room + PLACEHOLDER_BYTES - call.result_bytes
    if room is not None and room < 0:
        return state, [Record("result_dropped", where), End("stopped", "transcript_full")]
    recent = (*state.recent, call.digest)[-GUARD_WINDOW:] if state.limits.loop_guard else ()
    forecast = state.forecast and state.forecast | {"input": state.forecast["input"] + call.result_bytes}
    state = replace(state, accepted=state.accepted + 1, room=room, recent=recent, forecast=forecast)
    repeats = recent.count(call.digest)
    if repeats >= GUARD_STOPS_AT:
        return state, [End("stopped", "loop_detected")]
    return state, [Record("repeat_noticed", where | {"repeats": repeats})] if repeats >= GUARD_WARNS_AT else []


def with_call(state: State, position: int, **changes: Any) -> State:
    calls = state.calls
    return replace(state, calls=(*calls[:position], replace(calls[position], **changes), *calls[position + 1 :]))


def _finish(state: State, position: int, result: str, result_bytes: int = PLACEHOLDER_BYTES) -> Transition:
    digest = hashlib.sha256((state.calls[position].digest + result).encode()).hexdigest()[:10]
    return _advance(with_call(state, position, status="finished", digest=digest, result_bytes=result_bytes))


def _tool_completed(state: State, event: Event) -> Transition:
    data = event.data
    return _finish(replace(state, tool_calls=state.tool_calls + 1), data["position"], data["digest"], data["bytes"])


def _task_abandoned(state: State, event: Event) -> Transition:
    if event.data["task"] == "model":
        return _fail(state, event)
    if event.data["task"] == "tool":
        return _finish(state, event.data["position"], "lost")
    return _notification_failed(state, event) if event.data["task"] == "notify" else (state, [])


# Waits


def _approval_requested(state: State, event: Event) -> Transition:
    signal = event.data["signal"]
    state = with_call(state, event.data["position"], status="waiting", signal=signal)
    timeout = event.data.get("timeout", state.limits.approval_timeout)
    return state, [OpenWait(signal, APPROVAL, event.sequence, timeout), _notify(signal, 0, 0)]


def _result_requested(state: State, event: Event) -> Transition:
    signal = event.data["signal"]
    # The step that follows only takes the client's answer in, so it is safe to redo.
    state = with_call(state, event.data["position"], status="waiting", signal=signal, at_most_once=False)
    return state, [OpenWait(signal, RESULT, event.sequence, state.limits.approval_timeout)]


def _wait_closed(state: State, event: Event) -> Transition:
    position = next(i for i, call in enumerate(state.calls) if call.signal == event.data["signal"])
    decision = event.data.get("decision", "expired")
    if decision not in ("reject", "expired"):
        return _advance(with_call(state, position, status="ready"))
    return _finish(state, position, decision)


def _notify(signal: str, failures: int, delay: float) -> StartActivity:
    input = {"signal": signal, "failures": failures}
    return StartActivity(f"notify:{failures}:{signal}", "notify", "tool", TOOL_ATTEMPTS, input, delay)


def _notification_failed(state: State, event: Event) -> Transition:
    signal, failures = event.data["signal"], event.data["failures"] + 1
    still_open = any(call.signal == signal and call.status == "waiting" for call in state.calls)
    pause = pause_after(failures, event.data)
    return state, [_notify(signal, failures, pause)] if still_open and pause else []


def pause_after(failures: int, reply: Json) -> float | None:
    """Before the next try at telling someone. There is none once a webhook has said that it is gone."""
    if failures > len(NOTIFY_PAUSES) or reply.get("status") == 410:
        return None
    return float(max(NOTIFY_PAUSES[failures - 1], reply.get("retry_after", 0)))


_TRANSITIONS: dict[str, Callable[[State, Event], Transition]] = {
    "turn_completed": _turn_completed,
    "turn_failed": _turn_failed,
    "turn_postponed": _turn_postponed,
    "turn_interrupted": _request_sent,
    "start_due": lambda state, event: next_turn(replace(state, waiting=None)),
    "prepared": _prepared,
    "interrupt_requested": _interrupt_requested,
    "answered": _answered,
    "steered": lambda state, event: (replace(state, steers=state.steers + 1), []),
    "bound_reached": lambda state, event: (state, [End("stopped", event.data["stop"], event.sequence)]),
    "tool_completed": _tool_completed,
    "tool_postponed": _tool_postponed,
    "tool_failed": _fail,
    "call_unanswered": lambda state, event: _finish(state, event.data["position"], "unanswered"),
    "task_abandoned": _task_abandoned,
    "approval_requested": _approval_requested,
    "result_requested": _result_requested,
    "wait_answered": _wait_closed,
    "wait_expired": _wait_closed,
    "notification_failed": _notification_failed,
}
