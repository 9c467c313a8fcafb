"""A job's transitions. Pure. It plans a wave, waits for all of it, and plans again."""

from outlast.engine.workflow import Command, End, Event, Json, OpenWait, StartActivity, StartChild
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition
from outlast.loop.limits import Limits
from outlast.loop.state import LOOP, State

ADOPTION = "adoption"  # the one thing that a job waits for a person about
PURPOSES = {"s": "draw", "c": "score", "e": "replay", "p": "probe", "g": "stage"}  # by the letter of a child's name


def with_jobs(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        data = event.data
        if "job" not in (state.facts if state else data.get("facts", ())):
            return inner(state, event)
        if state is None:
            return _plan(State(Limits.model_validate(data["limits"]), data["facts"]), event)
        match event.type:
            case "planned":
                children: list[Command] = [_start(name, start, event) for name, start in data["children"].items()]
                return state.noting(plan=event.sequence, wave=dict.fromkeys(data["children"], "running")), children
            case "child_changed":
                return _child_changed(state, event)
            case "adoption_requested":
                wait = OpenWait(ADOPTION, ADOPTION, event.sequence, data["timeout"])
                return state.noting(plan=event.sequence, wave={ADOPTION: "suspended"}), [wait]
            case "wait_answered" | "wait_expired":
                return _plan(state, event)
            case "job_ended":
                return state, [End(data["status"], data["stop"], event.sequence)]
            case "task_abandoned":
                return state, [End("failed", "failed", event.sequence)]
        return state, []

    return decide


def is_suspended(state: State) -> bool:
    return {*state.facts.get("wave", {}).values()} == {"suspended"}


def _start(name: str, start: Json, planned: Event) -> StartChild:
    where = {"planned_at": planned.sequence} if "score" not in start["facts"] else {}  # a score has no task
    return StartChild(name, LOOP, start | {"facts": start["facts"] | where}, purpose=PURPOSES[name[0]])


def _child_changed(state: State, event: Event) -> Transition:
    data = event.data
    if "state" not in data:
        return state.noting(wave=state.facts["wave"] | {data["child"]: data["status"]}), []
    wave = {name: status for name, status in state.facts["wave"].items() if name != data["child"]}
    report = data["state"]
    state = state.adding(report.get("usage", {}), report.get("unpriced", 0), report.get("labels", ())).noting(wave=wave)
    return (state, []) if wave else _plan(state, event)


def _plan(state: State, event: Event) -> Transition:
    return state.noting(wave={}), [StartActivity(f"plan:{event.sequence}", "plan", "tool", TOOL_ATTEMPTS)]
