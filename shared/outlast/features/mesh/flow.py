"""A delegation's transitions, around the loop's own. Pure.

A `delegate` call is two tool steps. The first only asks. Once every call of its batch has asked, the children start;
once they have all ended, their results are merged in call order, and a second step gives each call its result.
"""

from collections.abc import Callable
from dataclasses import replace

from outlast.engine.workflow import Command, Event, Hook, Json, Send, SetTimer, StartActivity, StartChild
from outlast.features.mesh import MeshFacts, grants
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, end_of, with_call
from outlast.loop.limits import shares
from outlast.loop.state import LOOP, State, labels_in
from outlast.loop.stored import facts_in

MAX_RECORDS = 512  # past which refusals are left out, so that a model that keeps trying cannot grow the state
_GOING = ("running", "suspended")


def with_delegation(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state is None:
            return inner(state, event)
        state, first = _TRANSITIONS[event.type](state, event) if event.type in _TRANSITIONS else (state, [])
        state, then = inner(state, event)
        if end_of(then) or not _facts(state).batch:
            return state, first + then
        state, started = _start_batch(state)
        state, finished = _finish_batch(state)
        return state, first + then + started + finished

    return decide


def is_suspended(state: State) -> bool | None:
    statuses = {each["status"] for each in _facts(state).batch}
    return "suspended" in statuses and "running" not in statuses if statuses else None


def steps_used(stored: Json) -> int:
    """The rounds of a run and of all below it."""
    children = [each for each in MeshFacts.of(facts_in(stored)).delegations if ":" not in each.get("child", ":")]
    return int(stored.get("rounds", 0) + sum(record.get("steps_used", 0) for record in children))


def _facts(state: State) -> MeshFacts:
    return MeshFacts.of(state.facts)


def _amended(state: State, which: Callable[[Json], bool], **changes: object) -> State:
    return state.noting(MeshFacts(batch=[each | changes if which(each) else each for each in _facts(state).batch]))


# Starting


def _requested(state: State, event: Event) -> Transition:
    position = event.data["position"]
    asked = {"position": position, "request": event.sequence, "peer": event.data["peer"], "status": "asked"}
    batch = sorted([*_facts(state).batch, asked], key=lambda each: each["position"])
    return with_call(state.noting(MeshFacts(batch=batch)), position, interruptible=True), []  # nothing has begun yet


def _start_batch(state: State) -> Transition:
    batch = _facts(state).batch
    running = {position for position, call in enumerate(state.calls) if call.status == "running"}
    if any(each["status"] != "asked" for each in batch) or running - {each["position"] for each in batch}:
        return state, []
    going: list[Json] = []
    for each in batch:
        verdict = grants.refusal(state, each["peer"], len(going))
        if not verdict and batch[1:] and "agent_id" in _facts(state).peers[each["peer"]]:
            verdict = "peer_unavailable"  # a hook has renamed the peer since the batch was formed
        if verdict:
            state = _amended(state, each.__eq__, status="refused", refusal=verdict)
        else:
            going.append(each)
    if not going:
        return state, []
    if "agent_id" in _facts(state).peers[going[0]["peer"]]:
        return _ask_durable_peer(state, going[0])
    left, commands = grants.tokens_left(state), list[Command]()
    tokens = [None] * len(going) if left is None else shares(left, len(going))
    delegations = shares(grants.mandate_of(state).max_delegations - len(going), len(going))
    for each, cap, share in zip(going, tokens, delegations, strict=True):
        count = _facts(state).children + 1
        start = grants.start_of_child(state, each, cap, share, alone=not batch[1:])
        commands.append(StartChild(f"d{count}", LOOP, start, kind=each["peer"]))
        state = _amended(
            state.noting(MeshFacts(children=count)), each.__eq__, status="running", child=f"d{count}", share=share
        )
        state = with_call(state, each["position"], interruptible=False, has_child=True)
    return state, commands


def _ask_durable_peer(state: State, each: Json) -> Transition:
    input = {"request": each["request"], "peer": each["peer"], "labels": grants.labels_at(state, each["position"])}
    state = with_call(state, each["position"], has_child=True)
    return _amended(state, each.__eq__, status="running", durable=True), [
        StartActivity(f"ask:{each['request']}", "ask_peer", "tool", TOOL_ATTEMPTS, input),
        SetTimer("peer_timed_out", _facts(state).peers[each["peer"]]["reply_timeout"]),
    ]


# Finishing


def _child_changed(state: State, event: Event) -> Transition:
    if not _facts(state).batch:  # the child is a job's, or a score
        return state, []
    data = event.data
    changes = {"status": data["status"], "stop": data.get("stop") or data["status"], "report": data.get("state", {})}
    return _amended(state, lambda each: each.get("child") == data["child"], **changes), []


def _peer_answered(state: State, event: Event) -> Transition:
    """By a reply, a refusal or the deadline. Whatever comes after the first is dropped."""
    data = event.data
    waiting = [each for each in _facts(state).batch if each.get("durable") and each["status"] == "running"]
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
    return state, [Send(f":{each['child']}", event.type, {}) for each in _facts(state).batch if "child" in each]


def _finish_batch(state: State) -> Transition:
    """A call that asked only once the others had started is left for the next batch."""
    batch, commands = [each for each in _facts(state).batch if each["status"] != "asked"], list[Command]()
    if any(each["status"] in _GOING for each in batch):
        return state, []
    for each in batch:
        record = _record(state, each)
        state = with_call(_merged(state, each, record, alone=not batch[1:]), each["position"], interruptible=False)
        input = {"position": each["position"], "delegation": record}
        commands.append(StartActivity(f"after:{each['request']}", "tool", "tool", TOOL_ATTEMPTS, input))
    return state.noting(MeshFacts(batch=[each for each in _facts(state).batch if each not in batch])), commands


def _record(state: State, each: Json) -> Json:
    report = each.get("report", {})
    record = {name: each[name] for name in ("request", "child", "run_id", "stop", "refusal") if name in each} | {
        "chain": [*grants.mandate_of(state).chain, each["peer"] or "_invalid"],
        "serial": state.calls[each["position"]].facts.get("serial"),
        "usage": report.get("usage"),
        "resets": report.get("resets"),
        "steps_used": steps_used(report),
        "tool_calls": report.get("tool_calls", 0),
    }
    return {name: value for name, value in record.items() if value}


def _merged(state: State, each: Json, record: Json, *, alone: bool) -> State:
    report, facts = each.get("report", {}), _facts(state)
    theirs, labels = MeshFacts.of(facts_in(report)), labels_in(report)
    below = [
        {**one, "request": None} | ({"child": f"{each['child']}:{one['child']}"} if "child" in one else {})
        for one in theirs.delegations
    ]
    has_room = len(facts.delegations) < MAX_RECORDS
    unused = theirs.mandate["max_delegations"] if theirs.mandate else 0
    used = 0 if "refusal" in each else 1 + each.get("share", 0) - unused
    merged = MeshFacts(
        delegations=[*facts.delegations, *(one for one in [*below, record] if has_room or "refusal" not in one)],
        mandate={**(facts.mandate or {}), "max_delegations": grants.mandate_of(state).max_delegations - used},
        brought=sorted({*facts.brought, *labels}),
        released=sorted({*facts.released, *(theirs.released if alone else ())}),
    )
    state = replace(state.noting(merged), tool_calls=state.tool_calls + report.get("tool_calls", 0))
    return state.adding(report.get("usage", {}), report.get("unpriced", 0), labels)


def _tool_completed(state: State, event: Event) -> Transition:
    if brought := event.data.get("brought"):  # by calls inside the tool
        state = state.noting(MeshFacts(brought=sorted({*_facts(state).brought, *brought})))
    if not (request := event.data.get("truncated_answer_to")):
        return state, []
    records = [r | {"answer_truncated": True} if r["request"] == request else r for r in _facts(state).delegations]
    return state.noting(MeshFacts(delegations=records)), []


def _wait_answered(state: State, event: Event) -> Transition:
    """An approved call's labels count from now, and it releases the rules that asked only once."""
    decided = next((call.facts for call in state.calls if call.signal == event.data["signal"]), {})
    if event.data["decision"] not in ("approve", "edit") or "labels" not in decided:
        return state, []
    released = sorted({*_facts(state).released, *decided.get("releases", ())})
    return state.noting(MeshFacts(released=released)).adding({}, 0, decided["labels"]), []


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
