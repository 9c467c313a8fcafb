"""A job's transitions. Pure. It plans a wave, waits for all of it, and plans again."""

from dataclasses import replace

from outlast.engine.workflow import Command, End, Event, Json, OpenWait, StartActivity, StartChild
from outlast.features.jobs import ADOPTION, JobFacts
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, put_off
from outlast.loop.limits import Limits
from outlast.loop.state import LOOP, State, labels_in
from outlast.loop.stored import facts_in

PURPOSES = {"s": "draw", "c": "score", "e": "replay", "p": "probe", "g": "stage"}  # by the letter of a child's name


def with_jobs(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        data = event.data
        if not JobFacts.of(state.facts if state else facts_in(data)).job:
            return inner(state, event)
        if state is None:
            state = State(Limits.model_validate(data["limits"]), data["facts"])
            return put_off(state, event) or _plan(state, event)
        match event.type:
            case "start_due":
                return _plan(replace(state, waiting=None), event)
            case "planned":
                children: list[Command] = [_start(name, start, event) for name, start in data["children"].items()]
                wave = dict.fromkeys(data["children"], "running")
                return state.noting(JobFacts(plan=event.sequence, wave=wave)), children
            case "child_changed":
                return _child_changed(state, event)
            case "adoption_requested":
                wait = OpenWait(ADOPTION, ADOPTION, event.sequence, data["timeout"])
                return state.noting(JobFacts(plan=event.sequence, wave={ADOPTION: "suspended"})), [wait]
            case "wait_answered" | "wait_expired":
                return _plan(state, event)
            case "job_ended":
                return state, [End(data["status"], data["stop"], event.sequence)]
            case "task_abandoned":
                return state, [End("failed", "failed", event.sequence)]
        return state, []

    return decide


def is_suspended(state: State) -> bool | None:
    return {*wave.values()} == {"suspended"} if (wave := JobFacts.of(state.facts).wave) else None


def _start(name: str, start: Json, planned: Event) -> StartChild:
    where = JobFacts() if PURPOSES[name[0]] == "score" else JobFacts(planned_at=planned.sequence)  # a score has no task
    return StartChild(name, LOOP, start | {"facts": start["facts"] | where}, purpose=PURPOSES[name[0]])


def _child_changed(state: State, event: Event) -> Transition:
    data, wave = event.data, JobFacts.of(state.facts).wave
    if "state" not in data:
        return state.noting(JobFacts(wave={**wave, data["child"]: data["status"]})), []
    wave, report = {name: status for name, status in wave.items() if name != data["child"]}, data["state"]
    state = state.noting(JobFacts(wave=wave)).adding(
        report.get("usage", {}), report.get("unpriced", 0), labels_in(report)
    )
    return (state, []) if wave else _plan(state, event)


def _plan(state: State, event: Event) -> Transition:
    return state.noting(JobFacts(wave={})), [StartActivity(f"plan:{event.sequence}", "plan", "tool", TOOL_ATTEMPTS)]
