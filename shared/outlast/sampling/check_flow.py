"""The answer check's transitions, around the loop's own. Pure. An answer is final only once a scorer accepts it."""

from outlast.engine.workflow import End, Event, Record, StartActivity, StartChild
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, next_turn
from outlast.loop.limits import Limits
from outlast.loop.state import LOOP, State


def with_answer_check(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state is None or "answer_retries" not in state.facts:
            return inner(state, event)
        checking = state.facts.get("checking")
        if event.type == "answered" and not state.steers:
            return _begin(state, event)
        if checking and event.type == "child_changed" and "state" in event.data:
            return _scored(state, event, inner)
        if checking and event.type == "answer_rejected":
            state = state.noting(
                checking=None, last_turn=None, rejected=[*state.facts.get("rejected", ()), checking["child"]]
            )
            if len(state.facts["rejected"]) > state.facts["answer_retries"]:
                return state, [End("stopped", "answer_rejected", checking["answer"])]
            return next_turn(state)
        if checking and event.type in ("check_failed", "task_abandoned"):
            return state, [End("failed", "failed", event.sequence)]
        return inner(state, event)

    return decide


def _begin(state: State, answered: Event) -> Transition:
    count = state.facts.get("checks", 0) + 1
    facts = {"score": {"answer": answered.sequence}, "mesh": state.facts.get("mesh"), "budgets_above": state.budgets}
    start = {"limits": Limits(max_request_bytes=state.limits.max_request_bytes).stored(), "facts": facts}
    checking = {"child": f"c{count}", "answer": answered.sequence}
    return state.noting(checks=count, checking=checking), [StartChild(f"c{count}", LOOP, start, purpose="score")]


def _scored(state: State, event: Event, inner: Decide) -> Transition:
    data, checking = event.data, state.facts["checking"]
    if data["status"] == "stopped":
        return state.noting(last_turn=None), [End("stopped", data["stop"])]
    if data["state"].get("facts", {}).get("accepted"):
        state, commands = inner(state.noting(checking=None), Event(checking["answer"], "answered", {}))
        return state, [Record("answer_accepted", {"answer": checking["answer"]}), *commands]
    is_last = len(state.facts.get("rejected", ())) >= state.facts["answer_retries"]
    input = {"child": checking["child"], "is_last": is_last}
    return state, [StartActivity(f"rejection:{checking['child']}", "rejection", "tool", TOOL_ATTEMPTS, input)]
