"""The answer check's transitions, around the loop's own. Pure. An answer is final only once a scorer accepts it."""

from outlast.engine.workflow import End, Event, Json, Record, StartActivity, StartChild
from outlast.features.sampling import SamplingFacts
from outlast.loop.feature import facts_for
from outlast.loop.flow import TOOL_ATTEMPTS, Decide, Transition, next_turn
from outlast.loop.limits import Limits
from outlast.loop.state import LOOP, State, start_of
from outlast.loop.stored import HELPER, LoopFacts, facts_in


def with_answer_check(inner: Decide) -> Decide:
    def decide(state: State | None, event: Event) -> Transition:
        if state is None or (facts := SamplingFacts.of(state.facts)).answer_retries is None:
            return inner(state, event)
        checking, is_last = facts.checking, len(facts.rejected) >= facts.answer_retries
        if event.type == "answered" and not state.steers:
            return _begin(state, event, facts.checks + 1)
        if checking and event.type == "child_changed" and "state" in event.data:
            return _scored(state, event, inner, checking, is_last=is_last)
        if checking and event.type == "answer_rejected":
            state = state.noting(SamplingFacts(checking=None, rejected=[*facts.rejected, checking["child"]]))
            return (state, [End("stopped", "answer_rejected", checking["answer"])]) if is_last else next_turn(state)
        if checking and event.type in ("check_failed", "task_abandoned"):
            return state, [End("failed", "failed", event.sequence)]
        return inner(state, event)

    return decide


def _begin(state: State, answered: Event, count: int) -> Transition:
    facts = facts_for(HELPER, state.facts) | LoopFacts(budgets_above=state.budgets)
    facts |= SamplingFacts(score={"answer": answered.sequence})
    limits = Limits(max_request_bytes=state.limits.max_request_bytes, outage_timeout=state.limits.outage_timeout)
    start = start_of(limits, facts)
    state = state.noting(SamplingFacts(checks=count, checking={"child": f"c{count}", "answer": answered.sequence}))
    return state, [StartChild(f"c{count}", LOOP, start, purpose="score")]


def _scored(state: State, event: Event, inner: Decide, checking: Json, *, is_last: bool) -> Transition:
    if event.data["status"] == "stopped":
        return state, [End("stopped", event.data["stop"])]
    if SamplingFacts.of(facts_in(event.data["state"])).accepted:
        state, commands = inner(state.noting(SamplingFacts(checking=None)), Event(checking["answer"], "answered", {}))
        return state, [Record("answer_accepted", {"answer": checking["answer"]}), *commands]
    input = {"child": checking["child"], "is_last": is_last}
    return state, [StartActivity(f"rejection:{checking['child']}", "rejection", "tool", TOOL_ATTEMPTS, input)]
