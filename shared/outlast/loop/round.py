"""A round as history tells it, and the one result that each of its calls gets. Plain JSON throughout."""

import json
from dataclasses import dataclass, field
from datetime import datetime

from outlast.engine.rows import StoredEvent
from outlast.engine.workflow import Json
from outlast.loop.state import RETRY

DROPPED = "The call ran, but its result was dropped: it would overflow `max_request_bytes`."
_ATTACHED = ("tool-return", "tool-availability-delta")


@dataclass
class CallRecord:
    id: str
    tool: str
    fingerprint: str | None = None  # of the tool's schema and effect when it was called
    judged: str | None = None  # a digest of the arguments that the policy saw
    denied: str | None = None
    signal: str | None = None
    decision: Json | None = None
    deferred: bool = False  # to the client
    answer: Json | None = None  # the client's
    result: Json | None = None
    error: tuple[str, str] | None = None  # the outcome and text of a result that no tool gave
    repeats: int = 0
    redone: bool = False
    last_error: str | None = None  # of a try that another is to follow

    @property
    def is_finished(self) -> bool:
        return bool(self.result or self.error) or self.denied is not None

    @classmethod
    def of(cls, stored: Json) -> "CallRecord":
        return cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__})


@dataclass
class Round:
    step: int
    calls: list[CallRecord]
    at: datetime
    planned: list[Json]  # what its turn told the flow of each call
    begun_in: str | None = None  # the run that this one retries, whose keys its calls keep
    recorded_parts: dict[tuple[int, int], Json] = field(default_factory=dict)  # by event and index

    @classmethod
    def resumed(cls, stored: Json) -> "Round":
        calls, at = [CallRecord.of(call) for call in stored["calls"]], datetime.fromisoformat(stored["at"])
        return cls(stored["step"], calls, at, stored["planned"], stored["begun_in"])

    def position_of(self, event: StoredEvent) -> int | None:
        """Of the call that the event is about."""
        if event.type in ("wait_answered", "wait_expired"):
            return next((at for at, call in enumerate(self.calls) if call.signal == event.data["signal"]), None)
        return event.data.get("position")

    def apply(self, event: StoredEvent, payload: Json) -> None:
        if (position := self.position_of(event)) is None:
            return
        call, data, self.at = self.calls[position], event.data, event.at
        match event.type:
            case "approval_requested":
                call.signal = data["signal"]
            case "result_requested":
                call.signal, call.deferred = data["signal"], True
            case "wait_answered" if call.deferred:
                call.answer = payload
            case "wait_expired" if call.deferred:
                call.error = ("interrupted", "No result came from the client in time. Its outcome is unknown.")
            case "wait_answered" if payload["decision"] == "reject":
                call.error = ("denied", f"A reviewer rejected this call. {payload.get('reason', '')}".strip())
            case "wait_answered":
                call.decision = payload
            case "wait_expired":
                call.error = ("denied", "Not run: no approval came before the deadline.")
            case "tool_completed":
                call.result, call.redone = payload, call.redone or "attempt" in data
                self.recorded_parts |= {(event.sequence, i): part for i, part in enumerate(payload["parts"])}
            case "tool_postponed":
                call.redone |= "attempt" in data
                if data.get("waiting_for") == RETRY:
                    call.last_error = payload["failure"]["message"]
            case "tool_failed":
                call.error, call.redone = ("failed", payload["failure"]["message"]), call.redone or "attempt" in data
            case "task_abandoned":
                call.error = ("interrupted", "The worker was lost during this call. Its outcome is unknown.")
            case "call_unanswered":
                call.error = ("denied", "Not run: nobody answers a probe.")
            case "call_interrupted":
                call.error = ("interrupted", "The call was cancelled by an interrupt. Its outcome is unknown.")
            case "repeat_noticed":
                call.repeats = data["repeats"]
            case "result_dropped":
                for later in self.calls[data["position"] + 1 :]:
                    later.result, later.error = None, ("skipped", "Skipped: the conversation is full.")
                call.result, call.error = None, ("failed", DROPPED)

    def parts(self, ended_as: str | None = None) -> list[Json]:
        """Results in call order, then the content that tools sent along, as Pydantic AI orders them."""
        parts = [part for call in self.calls for part in self.parts_of(call, ended_as)]
        return sorted(parts, key=lambda part: part["part_kind"] not in _ATTACHED)

    def parts_of(self, call: CallRecord, ended_as: str | None) -> list[Json]:
        if call.result:
            first, *rest = call.result["parts"]
        else:
            first, rest = error_part(call.id, call.tool, *_why_no_result(call, ended_as), at=self.at), []
        if call.decision and call.decision["decision"] == "edit":
            arguments = json.dumps(call.decision["arguments"], ensure_ascii=False)
            first = _with_note(first, f"A reviewer edited this call. Its arguments were changed to: {arguments}")
        if call.redone and first["outcome"] != "success":
            first = _with_note(first, "An earlier attempt at this call was lost. Its outcome is unknown.")
        if call.repeats:
            note = f"Warning: this call has now given the same result {call.repeats} times. Try something else."
            first = _with_note(first, note)
        return [first, *rest]


def error_part(call_id: str, tool: str, outcome: str, text: str, at: datetime) -> Json:
    return {
        "part_kind": "tool-return",
        "tool_name": tool,
        "tool_call_id": call_id,
        "content": text,
        "outcome": outcome,
        "timestamp": at.isoformat(),
    }


def _why_no_result(call: CallRecord, ended_as: str | None) -> tuple[str, str]:
    if call.error:
        return call.error
    if call.denied is not None:
        return "denied", call.denied
    if call.last_error and ended_as != "cancelled":
        return "failed", call.last_error
    if ended_as == "cancelled" and (call.decision or call.deferred or not call.signal):
        return "interrupted", "The run was cancelled before this call had a result. Its outcome is unknown."
    if ended_as == "interrupted" and call.signal and not (call.decision or call.deferred):
        return "denied", "Not run: the approval was rejected by an interrupt."
    return "skipped", f"Not run: the run ended first ({ended_as})."


def _with_note(part: Json, note: str) -> Json:
    content = part["content"]
    if isinstance(content, str):
        content = f"{content}\n[{note}]"
    else:  # files are only recognised at the top of a list
        content = [*content, note] if isinstance(content, list) else [content, note]
    return part | {"content": content, "tool_kind": None}
