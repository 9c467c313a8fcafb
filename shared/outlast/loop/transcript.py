"""A run's conversation, folded from its history. Messages are opaque JSON here.

Each turn stores an entry: "keep the first n messages, then append these". What history already
holds is not stored again: a tool's result, or a message that has only moved, is a pointer, and
unchanged instructions are left out.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime

from pydantic_core import to_json

from outlast.engine import history, runs
from outlast.engine.core import Engine
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop import passages
from outlast.loop.live import text_of
from outlast.loop.round import CallRecord, Round, error_part
from outlast.loop.stored import LoopTask

WARM_RUNS = 16
_RESUMED = ("messages", "carry", "rounds", "saving", "failed_usage", "steers", "carried_steers", "steer_ids")


@dataclass(eq=False)
class Transcript:
    position: history.Position = field(default_factory=history.Position)
    task: Json = field(default_factory=dict)
    limits: Json = field(default_factory=dict)
    tenant_declared: bool = False  # by the request, and not by its key
    steers: list[Json] = field(default_factory=list)  # as message parts, until a request carries them
    messages: list[Json] = field(default_factory=list)
    interrupted: str = ""  # the text of a turn that was cancelled midway
    carry: Json | None = None
    round: Round | None = None
    rounds: int = 0
    carried_steers: list[Json] = field(default_factory=list)
    steer_ids: list[str] = field(default_factory=list)
    kept: Json = field(default_factory=dict)  # by setups and built-in tools, such as `notes`
    journals: dict[str, Json] = field(default_factory=dict)  # of durable code: the function's, or each call's
    saving: bool = False  # the last turn was one to save notes in
    failed_usage: Counter[str] = field(default_factory=Counter)  # since the last turn
    replied_at: datetime | None = None
    due_at: datetime | None = None  # when the next turn fell due, however many attempts it takes
    direct_steers: list[Json] = field(default_factory=list)  # those that no agent's inbox holds too
    input_was_refused: bool = False  # by Outlast itself
    _instructions: str | None = None

    @property
    def so_far(self) -> list[Json]:
        return self.messages or self.task.get("earlier", [])

    def arguments_of(self, call: CallRecord) -> object:
        """Of a call of the round in flight, as the model sent them."""
        return next(part["args"] for part in self.messages[-1]["parts"] if part.get("tool_call_id") == call.id)

    def entry(self, keep: int, messages: list[Json]) -> Json:
        recorded = self.round.recorded_parts if self.round else {}
        pointers = {part["tool_call_id"]: at for at, part in recorded.items() if part["part_kind"] == "tool-return"}

        def stored(part: Json) -> Json | tuple[int, int]:
            at = pointers.get(part.get("tool_call_id"))
            return at if at and recorded[at] == part else part

        instructions, appended = self._instructions, list[Json | int]()
        later = {to_json(message): index for index, message in enumerate(self.so_far[keep:], keep)}
        for message in messages:
            if later and (index := later.get(to_json(message))) is not None:
                appended.append(index)
                continue
            if message["kind"] == "request":
                message = message | {"parts": [stored(part) for part in message["parts"]]}
                if message["instructions"] == instructions:
                    del message["instructions"]
                instructions = message.get("instructions", instructions)
            appended.append(message)
        return {"keep": keep, "messages": appended}

    def closed(self, run: Run) -> list[Json]:
        """The messages. Once the run has ended, every call has exactly one result and no steer is missing."""
        messages = self.so_far
        parts = [*self._last_results(run), *self.steers] if run.ended_at else []
        keeps_input = self.interrupted or run.status in ("failed", "stopped")
        if keeps_input and not self.messages and self.task.get("input"):
            parts.insert(0, _said(self.task["input"], run.created_at))
        if parts:
            messages = [*messages, {"kind": "request", "parts": parts}]
        if self.interrupted and run.ended_at:
            text = {"part_kind": "text", "content": self.interrupted}
            reply = {"kind": "response", "parts": [text], "state": "interrupted", "timestamp": run.ended_at.isoformat()}
            messages = [*messages, reply]
        return messages

    def to_go_on_from(self, run: Run) -> list[Json]:
        """Without an input that would keep every later run from starting too."""
        is_refused = self.input_was_refused or run.stop == "transcript_full"
        return replace(self, task=self.task | LoopTask(input=None) if is_refused else self.task).closed(run)

    def without_held_steers(self) -> "Transcript":
        """Those that were not sent, and that an agent will run as messages."""
        return replace(self, steers=[steer for steer in self.steers if steer in self.direct_steers])

    def snapshot(self) -> Json:
        """For a retry to go on from."""
        round = self.round and asdict(replace(self.round, recorded_parts={})) | {"at": self.round.at.isoformat()}
        task = self.task | LoopTask(passages=(), earlier_at=self.replied_at.isoformat() if self.replied_at else None)
        resumed = {name: getattr(self, name) for name in _RESUMED} | {"round": round}
        return {"task": task, "kept": self.kept, "journals": self.journals, "resumed": resumed}

    def _resume(self, resumed: Json) -> None:
        steers = self.steers
        vars(self).update({name: resumed[name] for name in _RESUMED})
        self.steers, self.failed_usage = [*self.steers, *steers], Counter(self.failed_usage)
        if round := resumed["round"]:
            self.round = Round.resumed(round)

    def as_earlier(self, messages: list[Json]) -> LoopTask:
        """For a run that goes on from these of its messages."""
        return LoopTask(earlier=messages, earlier_at=self.replied_at.isoformat() if self.replied_at else None)

    def at_boundary(self, run: Run) -> list[Json]:
        """The messages as they would be if the run were cancelled now."""
        return self.closed(run if run.ended_at else replace(run, status="cancelled", ended_at=self.due_at))

    def _last_results(self, run: Run) -> list[Json]:
        last = self.messages[-1]["parts"] if self.messages else []
        calls = [part for part in last if part["part_kind"] == "tool-call"]
        if not (run.ended_at and calls):
            return []
        ended_as = run.stop or run.status
        parts = self.round.parts(ended_as) if self.round else []
        answered = {part["tool_call_id"] for part in parts if part["part_kind"] == "tool-return"}
        text = f"Not run: the run ended first ({ended_as})."
        rest = [
            error_part(call["tool_call_id"], call["tool_name"], "skipped", text, run.ended_at)
            for call in calls
            if call["tool_call_id"] not in answered
        ]
        return [*rest, *parts]

    def apply(self, event: StoredEvent, payload: Json) -> None:
        for owner, records in payload.get("journals", {}).items():
            journal = self.journals.setdefault(owner, {})
            for id, record in records.items():  # in order of writing, and None forgets one
                journal.pop(id, None)
                journal.update({id: record} if record else {})
        if event.type in ("turn_failed", "turn_postponed"):
            self.failed_usage.update(event.data.get("usage", {}))
            self.input_was_refused = event.data.get("code") == "invalid_input"
            return
        self.due_at = event.at
        self.kept |= payload.get("kept", {})
        if event.type in ("run_started", "prepared"):
            task = payload.get("task", payload)
            self.task, self.limits = self.task | task, event.data["limits"]
            self.tenant_declared = event.data.get("tenant_declared", self.tenant_declared)
            if earlier_at := LoopTask.of(task).earlier_at:
                self.replied_at = datetime.fromisoformat(earlier_at)
            if "resumed" in event.data:
                self._resume(payload["resumed"])
        elif event.type == "steered":
            self.steers.append(_said(payload["input"], event.at))
            self.steer_ids.append(event.data["id"])
            self.direct_steers += self.steers[-1:] if "direct" in event.data else []
        elif event.type == "cancel_requested":
            self.interrupted = text_of(payload.get("previews", []))
        elif event.type in ("turn_completed", "turn_interrupted"):
            self.messages = self.messages or list(self.so_far)
            self.messages[payload["keep"] :] = [self._expand(message) for message in payload["messages"]]
            self.carry, self.replied_at, self.failed_usage = payload["carry"], event.at, Counter()
            self.saving, self.journals = "saving" in event.data, {}
            self.carried_steers += self.steers[: event.data.get("steers", 0)]
            del self.steers[: event.data.get("steers", 0)]
            calls = [CallRecord.of(call) for call in payload["calls"]]
            self.round = Round(self.rounds, calls, event.at, event.data["calls"]) if calls else None
            self.rounds += bool(calls)
        elif event.type == "turn_discarded":
            self.messages.pop()
            self.round = None
        elif self.round:
            self.round.apply(event, payload)

    def _expand(self, message: Json | int) -> Json:
        if isinstance(message, int):
            return self.messages[message]
        if message["kind"] != "request":
            return message
        recorded = self.round.recorded_parts if self.round else {}
        self._instructions = message.get("instructions", self._instructions)
        parts = [recorded[part[0], part[1]] if isinstance(part, list) else part for part in message["parts"]]
        return message | {"parts": parts, "instructions": self._instructions}


def _said(content: object, at: datetime) -> Json:
    return {"part_kind": "user-prompt", "content": content, "timestamp": at.isoformat()}


class NoSuchTurn(LookupError):
    pass


def before_turn(engine: Engine, run: Run, turn: int) -> list[Json]:
    """The messages as they stood when the run made that model call, counting from 0."""
    transcript, turns = Transcript(), 0
    for event in history.read_verified(engine, run, transcript.position, ()):
        transcript.apply(event, passages.payload_of(engine, run.id, event))
        if event.type == "turn_completed" and "reply_at" in event.data:
            if turns == turn:
                return transcript.messages[: event.data["reply_at"]]
            turns += 1
    could_not_make_it = turns == turn and run.status in ("failed", "stopped")
    is_whole = transcript.messages or not LoopTask.of(transcript.task).history  # a caller's, which a turn takes in
    if could_not_make_it and is_whole and (messages := transcript.to_go_on_from(run)):
        return messages
    raise NoSuchTurn(f"Run {run.id} has {turns} recorded turns, counted from 0.")


class Transcripts:
    """Keeps the last few runs, so a warm worker reads only the events that it lacks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._warm: OrderedDict[str, Transcript] = OrderedDict()

    def find(self, run_id: str) -> tuple[Run, Transcript] | None:
        run = runs.find(self._engine, run_id)
        return (run, self.of(run)) if run else None

    def get(self, run_id: str) -> tuple[Run, Transcript]:
        if not (found := self.find(run_id)):
            raise Erased(run_id)
        return found

    def of(self, run: Run, latest: Sequence[StoredEvent] = ()) -> Transcript:
        transcript = self._warm.pop(run.id, None)  # put back only when whole
        if transcript is None or transcript.position.sequence > run.sequence:
            transcript = Transcript()
        for event in history.read_verified(self._engine, run, transcript.position, latest):
            transcript.apply(event, passages.payload_of(self._engine, run.id, event))
        transcript.position = history.Position(run.sequence, run.digest)
        self._keep(run.id, transcript)
        return transcript

    @contextmanager
    def apart(self, run_id: str) -> Iterator["Transcripts"]:
        """For a step that runs beside others. Reading a transcript changes it, so it shares none with them."""
        own = Transcripts(self._engine)
        if transcript := self._warm.pop(run_id, None):
            own._keep(run_id, transcript)
        yield own
        if transcript := own._warm.get(run_id):
            self._keep(run_id, transcript)

    def _keep(self, run_id: str, transcript: Transcript) -> None:
        self._warm[run_id] = transcript
        if len(self._warm) > WARM_RUNS:
            self._warm.popitem(last=False)


def reply_parts(event: StoredEvent, entry: Json) -> list[Json]:
    """Of a `turn_completed` event and its payload."""
    replies = entry["messages"][event.data["reply_at"] - entry["keep"] :][:1] if "reply_at" in event.data else []
    return [part for reply in replies for part in reply["parts"]]


def reply_text(event: StoredEvent, entry: Json) -> str:
    return "".join(part["content"] for part in reply_parts(event, entry) if part["part_kind"] == "text")
