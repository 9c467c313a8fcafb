"""Where two recordings of one task part ways."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from outlast.engine.core import Engine
from outlast.engine.workflow import Json
from outlast.features.refine.recording import Recording, Turn, load
from outlast.text import as_text

MAX_DETAILED_TURNS, MAX_SHOWN_CHARS = 50, 1000  # so that the report on 16 candidates fits a reply


def diff(engine: Engine, one: Recording, other: Recording) -> Json:
    turns = list(_turns(engine, one, other))
    for turn in [turn for turn in turns if "before" in turn][MAX_DETAILED_TURNS:]:
        del turn["before"], turn["after"]
    first = next(({"agent": t["agent"], "turn": t["turn"]} for t in turns if t["status"] == "diverged"), None)
    stops = {"completed" if each.stop == "answer_rejected" else each.stop for each in (one, other)}  # no check is rerun
    return {"first_divergence": first, "end_diverged": len(stops) > 1, "turns": turns}


def replay_counts(engine: Engine, evaluation: Recording) -> Counter[str]:
    calls = [call for round in evaluation.rounds for call in round]
    own = Counter(call.replay for call in calls if call.replay)
    return sum((replay_counts(engine, load(engine, call.child)) for call in calls if call.child), own)


def answer_of(recording: Recording) -> str:
    return as_text(recording.result.get("output", ""))


def _turns(engine: Engine, one: Recording, other: Recording) -> Iterator[Json]:
    for index, (a, b) in enumerate(zip_longest(one.turns, other.turns)):
        before, after = _shown(one, a), _shown(other, b)
        differs = [name for name in before | after if before.get(name) != after.get(name)] if a and b else ["missing"]
        status = "same" if not differs else "reworded" if differs == ["text"] else "diverged"
        row = {"agent": one.run.kind, "turn": index, "status": status, "differs": differs}
        yield row | ({"before": _short(before), "after": _short(after)} if differs else {})
        for call, its in zip(a.calls, b.calls, strict=False) if a and b else ():
            if call.child and its.child:
                yield from _turns(engine, load(engine, call.child), load(engine, its.child))


def _shown(recording: Recording, turn: Turn | None) -> Json:
    if turn is None:
        return {}
    is_answer = turn is recording.turns[-1] and "output" in recording.result
    return {
        "calls": [call.tool for call in turn.calls],
        "arguments": [call.arguments for call in turn.calls],
        "decisions": [call.decision for call in turn.calls],
        "stop_reason": "length" if turn.was_cut_off else "tool_calls" if turn.calls else "end",
        "text": answer_of(recording) if is_answer else turn.text,
    }


def _short(shown: Json) -> Json:
    return {
        name: value if len(text := as_text(value)) <= MAX_SHOWN_CHARS else text[:MAX_SHOWN_CHARS] + "…"
        for name, value in shown.items()
    }
