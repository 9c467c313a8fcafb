"""A delegation's transitions, around the loop's own. Pure.

A `delegate` call is two tool steps. The first only asks. Once every call of its batch has asked, the children start;
once they have all ended, their results are merged in call order, and a second step gives each call its result.
"""

from collections.abc import Callable
from dataclasses import replace

from outlast.engine.workflow import Command, Event, Hook, Json, Send, SetTimer, StartActivity, StartChild
from outlast.loop import flow
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, end_of, with_call
from outlast.loop.mandate import StoredMandate
from outlast.loop.state import LOOP, State
from outlast.mesh import grants

MAX_RECORDS = 512  # past which refusals are left out, so that a model that keeps trying cannot grow the state
_GOING = ("running", "suspended")


def with_delegation(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state is None:
            return inner(state, event)
        state, first = _TRANSITIONS[event.type](state, event) if event.type in _TRANSITIONS else (state, [])
        state, then = inner(state, event)
        if end_of(then) or not _batch(state):
            return state, first + then
        state, started = _start_batch(state)
        state, finished = _finish_batch(state)
        return state, first + then + started + finished

    return decide


def is_suspended(state: State) -> bool:
    if not (batch := _batch(state)):
        return flow.is_suspended(state)
    statuses = {each["status"] for each in batch}
    return "suspended" in statuses and "running" not in statuses


def steps_used(stored: Json) -> int:
    """The rounds of a run and of all below it."""
    children = [
        record for record in stored.get("facts", {}).get("delegations", ()) if ":" not in record.get("child", ":")
    ]
    return int(stored.get("rounds", 0) + sum(record.get("steps_used", 0) for record in children))


def _batch(state: State) -> list[Json]:
    batch: list[Json] = state.facts.get("batch", [])
    return batch


def _amended(state: State, which: Callable[[Json], bool], **changes: object) -> State:
    return state.noting(batch=[each | changes if which(each) else each for each in _batch(state)])


# Starting


def _requested(state: State, event: Event) -> Transition:
    position = event.data["position"]
    asked = {"position": position, "request": event.sequence, "peer": event.data["peer"], "status": "asked"}
    batch = sorted([*_batch(state), asked], key=lambda each: each["position"])
    return with_call(state.noting(batch=batch), position, interruptible=True), []  # nothing has begun yet


def _start_batch(state: State) -> Transition:
    batch = _batch(state)
    running = {position for position, call in enumerate(state.calls) if call.status == "running"}
    if any(each["status"] != "asked" for each in batch) or running - {each["position"] for each in batch}:
        return state, []
    going: list[Json] = []
    for each in batch:
        verdict = grants.refusal(state, each["peer"], len(going))
        if not verdict and batch[1:] and "agent_id" in state.facts["peers"][each["peer"]]:
            verdict = "peer_unavailable"  # a hook has renamed the peer since the batch was formed
        if verdict:
            state = _amended(state, each.__eq__, status="refused", refusal=verdict)
        else:
            going.append(each)
    if not going:
        return state, []
    if "agent_id" in state.facts["peers"][going[0]["peer"]]:
        return _ask_durable_peer(state, going[0])
    left, commands = grants.tokens_left(state), list[Command]()
    tokens = [None] * len(going) if left is None else grants.shares(left, len(going))
    delegations = grants.shares(grants.mandate_of(state).max_delegations - len(going), len(going))
    for each, cap, share in zip(going, tokens, delegations, strict=True):
        count = state.facts.get("children", 0) + 1
        start = grants.start_of_child(state, each, cap, share, alone=not batch[1:])
        commands.append(StartChild(f"d{count}", LOOP, start, kind=each["peer"]))
        state = _amended(state.noting(children=count), each.__eq__, status="running", child=f"d{count}", share=share)
        state = with_call(state, each["position"], interruptible=False)
    return state, commands


def _ask_durable_peer(state: State, each: Json) -> Transition:
    input = {"request": each["request"], "peer": each["peer"], "labels": grants.labels_at(state, each["position"])}
    return _amended(state, each.__eq__, status="running", durable=True), [
        StartActivity(f"ask:{each['request']}", "ask_peer", "tool", TOOL_ATTEMPTS, input),
        SetTimer("peer_timed_out", state.facts["peers"][each["peer"]]["reply_timeout"]),
    ]


# Finishing


def _child_changed(state: State, event: Event) -> Transition:
    data = event.data
    changes = {"status": data["status"], "stop": data.get("stop") or data["status"], "report": data.get("state", {})}
    return _amended(state, lambda each: each.get("child") == data["child"], **changes), []


def _peer_answered(state: State, event: Event) -> Transition:
    """By a reply, a refusal or the deadline. Whatever comes after the first is dropped."""
    data = event.data
    waiting = [each for each in _batch(state) if each.get("durable") and each["status"] == "running"]
    if not waiting or data.get("request", waiting[0]["request"]) != waiting[0]["request"]:
        return state, []
    if event.type == "peer_replied":
        changes = {"stop": data["stop"], "run_id": data["op"], "report": {"labels": data["peer_labels"]}}
    elif event.type == "peer_timed_out":
        changes = {"stop": "reply_timeout"}
    else:
        changes = {"refusal": data.get("verdict", "peer_unavailable")}
    state = _amended(state, waiting[0].__eq__, status="ended", **changes)
    return state, [SetTimer("peer_timed_out", None), Hook("stop_asking", {})]


def _task_abandoned(state: State, event: Event) -> Transition:
    return _peer_answered(state, event) if event.data["task"] == "ask_peer" else (state, [])


def _interrupt_requested(state: State, event: Event) -> Transition:
    """A child that runs alone is interrupted too. A batch is left to end."""
    children = [each["child"] for each in _batch(state) if "child" in each]
    return state, [Send(f":{children[0]}", event.type, {})] if len(children) == 1 else []


def _finish_batch(state: State) -> Transition:
    """A call that asked only once the others had started is left for the next batch."""
    batch, commands = [each for each in _batch(state) if each["status"] != "asked"], list[Command]()
    if any(each["status"] in _GOING for each in batch):
        return state, []
    for each in batch:
        record = _record(state, each)
        state = with_call(_merged(state, each, record, alone=not batch[1:]), each["position"], interruptible=False)
        input = {"position": each["position"], "delegation": record}
        commands.append(StartActivity(f"after:{each['request']}", "tool", "tool", TOOL_ATTEMPTS, input))
    return state.noting(batch=[each for each in _batch(state) if each not in batch]), commands


def _record(state: State, each: Json) -> Json:
    report = each.get("report", {})
    record = {name: each[name] for name in ("request", "child", "run_id", "stop", "refusal") if name in each} | {
        "chain": [*state.facts["mandate"]["chain"], each["peer"] or "_invalid"],
        "serial": state.calls[each["position"]].facts.get("serial"),
        "usage": report.get("usage"),
        "resets": report.get("resets"),
        "steps_used": steps_used(report),
        "tool_calls": report.get("tool_calls", 0),
    }
    return {name: value for name, value in record.items() if value}


def _merged(state: State, each: Json, record: Json, *, alone: bool) -> State:
    report, facts = each.get("report", {}), state.facts
    theirs, labels = report.get("facts", {}), report.get("labels", [])
    below = [
        {**one, "request": None} | ({"child": f"{each['child']}:{one['child']}"} if "child" in one else {})
        for one in theirs.get("delegations", [])
    ]
    records = facts.get("delegations", [])
    records = [*records, *(one for one in [*below, record] if "refusal" not in one or len(records) < MAX_RECORDS)]
    unused = StoredMandate.model_validate(theirs["mandate"]).max_delegations if "mandate" in theirs else 0
    used = 0 if "refusal" in each else 1 + each.get("share", 0) - unused
    state = state.noting(
        delegations=records,
        mandate=facts["mandate"] | {"max_delegations": grants.mandate_of(state).max_delegations - used},
        brought=sorted({*facts.get("brought", ()), *labels}),
        released=sorted({*facts.get("released", ()), *(theirs.get("released", ()) if alone else ())}),
    )
    state = replace(state, tool_calls=state.tool_calls + report.get("tool_calls", 0))
    return state.adding(report.get("usage", {}), report.get("unpriced", 0), labels)


def _tool_completed(state: State, event: Event) -> Transition:
    if brought := event.data.get("brought"):  # by calls inside the tool
        state = state.noting(brought=sorted({*state.facts.get("brought", ()), *brought}))
    if not (request := event.data.get("truncated_answer_to")):
        return state, []
    records = state.facts["delegations"]
    return state.noting(
        delegations=[r | {"answer_truncated": True} if r["request"] == request else r for r in records]
    ), []


def _wait_answered(state: State, event: Event) -> Transition:
    """An approved call's labels count from now, and it releases the rules that asked only once."""
    facts = next(call.facts for call in state.calls if call.signal == event.data["signal"])
    if event.data["decision"] not in ("approve", "edit") or "labels" not in facts:
        return state, []
    released = sorted({*state.facts.get("released", ()), *facts.get("releases", ())})
    return state.noting(released=released).adding({}, 0, facts["labels"]), []


_TRANSITIONS: dict[str, Callable[[State, Event], Transition]] = {
    "delegation_requested": _requested,
    "child_changed": _child_changed,
    "peer_replied": _peer_answered,
    "peer_refused": _peer_answered,
    "peer_timed_out": _peer_answered,
    "task_abandoned": _task_abandoned,
    "interrupt_requested": _interrupt_requested,
    "tool_completed": _tool_completed,
    "wait_answered": _wait_answered,
}
