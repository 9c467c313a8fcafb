"""Where a failed or stopped run stood, for another to go on from the same step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outlast.engine import history
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop import passages
from outlast.loop.feature import facts_for_a_retry
from outlast.loop.limits import Limits
from outlast.loop.manifest import SQL
from outlast.loop.round import CallRecord
from outlast.loop.state import CALLS, STATE, Call, State
from outlast.loop.stored import LoopFacts
from outlast.loop.transcript import Transcript

_UNDONE = ("turn_discarded", "result_dropped", "call_interrupted", "tool_failed")  # each is only how the run ended
_UNKNOWN = ("interrupted", "The run ended during this call, which is not made again. Its outcome is unknown.")
_COUNTERS = {"tool_retries", "output_retries_used"}  # a retry would otherwise fail on its first mistake


@dataclass(frozen=True)
class Resumption:
    state: State
    transcript: Transcript

    def data(self, limits: Limits) -> Json:
        """Of the event that the retry begins with."""
        state = self.state
        at = {name: getattr(state, name) for name in ("turns", "rounds", "free_rounds", "resets", "prepared")}
        at |= {"steers": len(self.transcript.steers), "recent": [*state.recent]}
        at |= {"calls": CALLS.dump_python(state.calls, exclude_defaults=True)}
        return {"limits": limits.stored(), "resumed": at, "retry_of": LoopFacts.of(state.facts).retry_of}

    def spent_bound(self, limits: Limits) -> str | None:
        """One that would stop it again at once."""
        state = replace(self.state, limits=limits)
        if state.out_of_tokens:
            return "max_total_tokens"
        has_calls = any(call.status == "ready" for call in state.calls)
        return "max_steps" if has_calls and state.rounds - state.free_rounds > limits.max_steps else None


def resumption(engine: Engine, source: Run) -> Resumption:
    state, transcript = STATE.validate_python(source.state), Transcript()
    events = history.read_verified(engine, source, transcript.position, ())
    remade = _turn_to_make_again(events)
    for event in events:
        if event is remade:
            transcript.failed_usage.update(event.data["usage"])
        elif event.type not in _UNDONE:
            transcript.apply(event, passages.payload_of(engine, source.id, event))
    transcript.carry = transcript.carry and {k: v for k, v in transcript.carry.items() if k not in _COUNTERS}

    calls: Sequence[Call] = ()
    if round := transcript.round:
        round.begun_in = round.begun_in or source.id
        not_begun = next((event.data["position"] for event in events if _failed_before_its_body(event)), None)
        calls = [
            _reopened(call, record, in_flight=call.status == "running" and position != not_begun)
            for position, (call, record) in enumerate(
                zip(state.calls or CALLS.validate_python(round.planned), round.calls, strict=True)
            )
        ]
    [spent], before = engine.database.all(SQL["spent_in_tree"], top=source.id), LoopFacts.of(state.facts).spent_before
    facts = facts_for_a_retry(state.facts) | LoopFacts(
        retry_of=source.id,
        tokens_before=state.tokens,
        spent_before=[before[0] + spent["tokens"], before[1] + spent["cost"]],
    )
    return Resumption(replace(state, facts=facts, usage={}, rounds=transcript.rounds, calls=(*calls,)), transcript)


def _turn_to_make_again(events: Sequence[StoredEvent]) -> StoredEvent | None:
    """The last, if it met a bound, or gave an answer that nothing has been said to since."""
    turn, unread, bounded = None, 0, False
    for event in events:
        if event.type in ("turn_completed", "turn_interrupted"):
            turn, unread, bounded = event, unread - event.data.get("steers", 0), True
        elif event.type == "steered":
            unread += 1
        elif event.type == "answered":
            bounded = False
        elif event.type == "turn_failed":  # so the run had gone on to another
            turn = None
        unread += event.data.get("resumed", {}).get("steers", 0)
    return turn if turn and turn.data.get("final") and (bounded or not unread) else None


def _failed_before_its_body(event: StoredEvent) -> bool:
    return event.type == "tool_failed" and "position" in event.data and event.data["code"] != "tool_retries_exhausted"


def _reopened(call: Call, record: CallRecord, *, in_flight: bool) -> Call:
    """The record is put right too. A decision stands, but today's policy is asked again."""
    if not (record.result or record.error) and (call.has_child or (in_flight and call.at_most_once)):
        record.error = _UNKNOWN
    if record.is_finished:
        return replace(call, status="finished")
    record.judged, record.redone = None, record.redone or in_flight
    record.deferred = record.answer is not None
    record.signal = record.signal if record.decision or record.answer else None
    return replace(call, status="ready", signal=None, put_off=None)
