"""A run's conversation, folded from its history. Messages are opaque JSON here.

Each turn stores an entry: "keep the first n messages, then append these". What history already
holds is not stored again: a tool's result is a pointer, and unchanged instructions are left out.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast.engine import history
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop.round import CallRecord, Round, error_part

WARM_RUNS = 16


@dataclass(eq=False)
class Transcript:
    position: history.Position = field(default_factory=history.Position)
    task: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    carry: Json | None = None
    round: Round | None = None
    rounds: int = 0
    _instructions: str | None = None

    def entry(self, keep: int, messages: list[Json]) -> Json:
        recorded = self.round.recorded_parts if self.round else {}
        pointers = {part["tool_call_id"]: at for at, part in recorded.items() if part["part_kind"] == "tool-return"}

        def stored(part: Json) -> Json | tuple[int, int]:
            at = pointers.get(part.get("tool_call_id"))
            return at if at and recorded[at] == part else part

        instructions, appended = self._instructions, []
        for message in messages:
            if message["kind"] == "request":
                message = message | {"parts": [stored(part) for part in message["parts"]]}
                if message["instructions"] == instructions:
                    del message["instructions"]
                instructions = message.get("instructions", instructions)
            appended.append(message)
        return {"keep": keep, "messages": appended}

    def closed(self, run: Run) -> list[Json]:
        """The messages, with exactly one result for every call if the run ended before they had one."""
        last = self.messages[-1]["parts"] if self.messages else []
        calls = [part for part in last if part["part_kind"] == "tool-call"]
        if not (run.ended_at and calls):
            return self.messages
        ended_as = run.stop or run.status
        parts = self.round.parts(ended_as) if self.round else []
        answered = {part["tool_call_id"] for part in parts if part["part_kind"] == "tool-return"}
        text = f"Not run: the run ended first ({ended_as})."
        rest = [
            error_part(call["tool_call_id"], call["tool_name"], "skipped", text, run.ended_at)
            for call in calls
            if call["tool_call_id"] not in answered
        ]
        return [*self.messages, {"kind": "request", "parts": [*rest, *parts]}]

    def apply(self, event: StoredEvent, payload: Json) -> None:
        if event.type == "run_started":
            self.task = payload
        elif event.type == "turn_completed":
            self.messages[payload["keep"] :] = [self._expand(message) for message in payload["messages"]]
            self.carry = payload["carry"]
            calls = [CallRecord(**call) for call in payload["calls"]]
            self.round = Round(self.rounds, calls, event.at) if calls else None
            self.rounds += bool(calls)
        elif event.type == "turn_discarded":
            self.messages.pop()
            self.round = None
        elif self.round:
            self.round.apply(event, payload)

    def _expand(self, message: Json) -> Json:
        if message["kind"] != "request":
            return message
        recorded = self.round.recorded_parts if self.round else {}
        self._instructions = message.get("instructions", self._instructions)
        parts = [recorded[part[0], part[1]] if isinstance(part, list) else part for part in message["parts"]]
        return message | {"parts": parts, "instructions": self._instructions}


class Transcripts:
    """Keeps the last few runs, so a warm worker reads only the events that it lacks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._warm: OrderedDict[str, Transcript] = OrderedDict()

    def of(self, run: Run, latest: Sequence[StoredEvent] = ()) -> Transcript:
        transcript = self._warm.pop(run.id, None)  # put back only when whole
        if transcript is None or transcript.position.sequence > run.sequence:
            transcript = Transcript()
        for event in history.read_verified(self._engine, run, transcript.position, latest):
            transcript.apply(event, self._engine.codec.decode(event.payload) if event.payload else {})
        transcript.position = history.Position(run.sequence, run.digest)
        self._warm[run.id] = transcript
        if len(self._warm) > WARM_RUNS:
            self._warm.popitem(last=False)
        return transcript
