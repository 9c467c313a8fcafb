"""What durable code waits for, and when it is entered again. Pure.

An entry opens a sleep, a callback or a child. Whatever ends that makes it `ready`, and a later entry takes it in.
"""

from collections.abc import Callable
from dataclasses import replace

from outlast.engine.workflow import Command, Event, Hook, Json, OpenWait, Send, SetTimer, StartActivity, StartChild
from outlast.features.durable import CALLBACK, DurableFacts
from outlast.features.mesh import MeshFacts
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, end_of, next_turn, with_call
from outlast.loop.state import LOOP, RESULT, State, labels_in
from outlast.loop.stored import LoopFacts, facts_in


def with_durable_code(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        commands: list[Command] = []
        if state and event.type in _TRANSITIONS:
            (state, commands), event = _TRANSITIONS[event.type](state, event), _as_the_loop_sees_it(state, event)
        if state and event.type == "answered" and _is_function(state):  # which reads no steer, so its agent keeps them
            ended, more = inner(replace(state, steers=0), event)
            return replace(ended, steers=state.steers), more
        if state is None or not end_of(commands):
            state, more = inner(state, event)
            commands += more
        if "stalls" in event.data:
            commands.insert(0, Hook("stall", {}))
        return state, [*map(_as_an_entry, commands)] if _is_function(state) else commands

    return decide


def is_suspended(state: State) -> bool | None:
    if not (facts := _facts(state)).left:
        return None
    if any(call.status == "running" and str(at) not in facts.left for at, call in enumerate(state.calls)):
        return False
    # A sleep may be the deadline of what else it waits for.
    statuses = [
        {each["status"] for id in left["awaits"] if (each := facts.open_steps.get(id))} for left in facts.left.values()
    ]
    return all("suspended" in each and "running" not in each for each in statuses)


def _facts(state: State) -> DurableFacts:
    return DurableFacts.of(state.facts)


def _is_function(state: State) -> bool:
    return LoopFacts.of(state.facts).is_function


def _owner(data: Json) -> str:
    return str(data.get("position", ""))


def _as_an_entry(command: Command) -> Command:
    if isinstance(command, StartActivity) and command.type == "model":
        return replace(command, type="enter", queue="tool")
    return command


def _as_the_loop_sees_it(state: State, event: Event) -> Event:
    data = event.data
    is_ours = {
        "child_changed": data.get("child", "").startswith("f"),
        "wait_answered": data.get("signal", "").startswith(CALLBACK),
        "wait_expired": data.get("signal", "").startswith(CALLBACK),
        "task_abandoned": data.get("task") in ("enter", "tool") and _owner(data) in _facts(state).advanced,
        "tool_postponed": state.interrupted and "entered" in data,
    }
    if is_ours.get(event.type):
        return Event(event.sequence, "", {})
    return replace(event, data=data | {"task": "model"}) if data.get("task") == "enter" else event


def _with_step(state: State, id: str, step: Json | None) -> State:
    others = {other: each for other, each in _facts(state).open_steps.items() if other != id}
    return state.noting(DurableFacts(open_steps=others | ({id: step} if step else {})))


def _find(state: State, key: str, value: object) -> str | None:
    return next((id for id, each in _facts(state).open_steps.items() if each.get(key) == value), None)


# What an entry records


def _recorded(state: State, event: Event) -> State:
    facts = _facts(state)
    noted = DurableFacts(records=facts.records + 1, advanced=sorted({*facts.advanced, _owner(event.data)}))
    state = replace(state.noting(noted), turns=max(state.turns, 1))  # or a named agent would take it for not begun
    is_over = state.waiting and (event.type == "step_completed" or state.waiting.reason != "retry")
    return replace(state, waiting=None, postponements=0) if is_over else state


def _opened(state: State, event: Event) -> Transition:
    state, data, id = _recorded(state, event), event.data, event.data["step"]
    step: Json = {"owner": _owner(data)}
    if "child" in data:
        state = _granting(state, -data["delegations"])
        start = StartChild(data["child"], LOOP, _start_of(data["start"], event), kind=data["kind"])
        return _with_step(state, id, step | {"status": "running", "child": data["child"]}), [start]
    if "signal" not in data:
        return _with_step(state, id, step | {"status": "asleep"}), [SetTimer("step_due", data["timeout"], id)]
    early = dict(_facts(state).early)
    if answer := early.pop(data["signal"].split(":")[1], None):
        step |= {"status": "ready", "at": answer}
        return _with_step(state.noting(DurableFacts(early=early)), id, step), []
    wait = OpenWait(data["signal"], RESULT, event.sequence, data["timeout"])
    return _with_step(state, id, step | {"status": "suspended", "signal": data["signal"]}), [wait]


def _start_of(start: Json, opened: Event) -> Json:
    return start | {"facts": start["facts"] | MeshFacts(delegated=opened.sequence)}


def _granting(state: State, delegations: int) -> State:
    if not (delegations and (mandate := MeshFacts.of(state.facts).mandate)):
        return state
    return state.noting(MeshFacts(mandate=mandate | {"max_delegations": mandate["max_delegations"] + delegations}))


def _dropped(state: State, event: Event, id: str) -> Transition:
    if not (step := _facts(state).open_steps.get(id)):
        return state, []
    if step["status"] == "ready":
        return _with_step(state, id, None), []
    if "child" in step:
        undo: Command = Send(f":{step['child']}", "cancel_requested", {"by": "parent"})
    elif "signal" in step:
        undo = Hook("withdraw_wait", {"signal": step["signal"], "by": event.sequence})
    else:
        undo = SetTimer("step_due", None, id)
    return _with_step(state, id, None), [undo]


def _entry_ended(state: State, event: Event) -> Transition:
    data, owner, facts = event.data, _owner(event.data), _facts(state)
    left = {"awaits": data["awaits"], "input": data["input"]}
    if owner:  # an interrupt need not wait for it
        left["interruptible"] = state.calls[int(owner)].interruptible
        state = with_call(state, int(owner), interruptible=True)
    state = replace(state.noting(DurableFacts(left={**facts.left, owner: left})), failed_attempts=0)
    is_ready = any(facts.open_steps.get(id, {}).get("status") == "ready" for id in data["awaits"])
    return _enter(state, event, owner) if is_ready or "goes_on" in data else (state, [])


def _enter(state: State, event: Event, owner: str) -> Transition:
    if state.interrupted:
        return state, []
    facts = _facts(state)
    others, left = {other: each for other, each in facts.left.items() if other != owner}, facts.left[owner]
    state = state.noting(DurableFacts(left=others, advanced=[each for each in facts.advanced if each != owner]))
    if not owner:
        return next_turn(state)
    again = StartActivity(f"enter:{event.sequence}", "tool", "tool", TOOL_ATTEMPTS, left["input"] | {"entered": True})
    return with_call(state, int(owner), interruptible=left["interruptible"]), [again]


# What it waits for


def _ready(state: State, event: Event, id: str | None) -> Transition:
    facts = _facts(state)
    if not (id and (step := facts.open_steps.get(id))):
        return state, []
    state = _with_step(state, id, step | {"status": "ready", "at": event.sequence})
    is_awaited = id in facts.left.get(step["owner"], {}).get("awaits", ())
    return _enter(state, event, step["owner"]) if is_awaited else (state, [])


def _callback_kept(state: State, event: Event) -> Transition:
    """Its wait may have opened since the api looked."""
    facts, alias = _facts(state), event.data["id"]
    for id, step in facts.open_steps.items():
        if step["status"] == "suspended" and step.get("signal", "").startswith(f"{CALLBACK}:{alias}:"):
            state, commands = _ready(state, event, id)
            return state, [Hook("withdraw_wait", {"signal": step["signal"], "by": event.sequence}), *commands]
    return state.noting(DurableFacts(early={**facts.early, alias: event.sequence})), []


def _child_changed(state: State, event: Event) -> Transition:
    data, id = event.data, _find(state, "child", event.data["child"])
    if "state" not in data or not data["child"].startswith("f"):
        return _with_step(state, id, _facts(state).open_steps[id] | {"status": data["status"]}) if id else state, []
    report, mesh = data["state"], MeshFacts.of(state.facts)
    state = _granting(state, (MeshFacts.of(facts_in(report)).mandate or {}).get("max_delegations", 0))
    if labels := labels_in(report):
        state = state.noting(MeshFacts(brought=sorted({*mesh.brought, *labels})))
    state = replace(state, tool_calls=state.tool_calls + report.get("tool_calls", 0))
    return _ready(state.adding(report.get("usage", {}), report.get("unpriced", 0), labels), event, id)


# How a call or an attempt ends


def _call_ended(state: State, event: Event) -> Transition:
    facts, owner, commands = _facts(state), _owner(event.data), list[Command]()
    if owner not in facts.advanced and not facts.open_steps:
        return state, []
    for id in (id for id, step in facts.open_steps.items() if step["owner"] == owner):
        state, more = _dropped(state, event, id)
        commands += more
    return state.noting(DurableFacts(advanced=[each for each in facts.advanced if each != owner])), commands


def _task_abandoned(state: State, event: Event) -> Transition:
    """Attempts that got further are not held against it."""
    data = dict(event.data)
    if data.pop("task") not in ("enter", "tool"):
        return state, []
    if _owner(data) not in _facts(state).advanced:
        return _call_ended(state, event)
    input = {name: value for name, value in data.items() if name != "attempt"}
    return _entry_ended(state, replace(event, data=data | {"awaits": [], "input": input, "goes_on": True}))


def _tool_postponed(state: State, event: Event) -> Transition:
    """An interrupt must not say of a call that is partly done that it was not run."""
    if not (state.interrupted and "entered" in event.data):
        return state, []
    return _entry_ended(state, replace(event, data=event.data | {"awaits": [], "input": {}}))


def _wait_closed(state: State, event: Event) -> Transition:
    return _ready(state, event, _find(state, "signal", event.data["signal"]))


_TRANSITIONS: dict[str, Callable[[State, Event], Transition]] = {
    "step_opened": _opened,
    "step_completed": lambda state, event: _dropped(_recorded(state, event), event, event.data["step"]),
    "step_dropped": lambda state, event: _dropped(state, event, event.data["step"]),
    "entry_ended": _entry_ended,
    "step_due": lambda state, event: _ready(state, event, event.data["id"]),
    "wait_answered": _wait_closed,
    "wait_expired": _wait_closed,
    "callback_kept": _callback_kept,
    "child_changed": _child_changed,
    "tool_completed": _call_ended,
    "tool_postponed": _tool_postponed,
    "task_abandoned": _task_abandoned,
}
