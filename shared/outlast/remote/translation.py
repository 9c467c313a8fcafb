"""A run's full stream, as the events that Pydantic AI's own run would give."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile
from typing import Any

from pydantic_ai import RunUsage
from pydantic_ai import messages as ai

from outlast import typed, wire
from outlast.bridge import messages as codec
from outlast.bridge.adapters import Retraction
from outlast.bridge.messages import Json
from outlast.loop.usage import uncounted
from outlast.remote.arguments import Arguments
from outlast.remote.call_ids import CallId
from outlast.remote.threads import Place

Events = Iterator[ai.AgentStreamEvent]
_TURN = -1  # in place of a call's position


@dataclass
class Call:
    part: ai.ToolCallPart  # under the id that the caller gets
    model_id: str
    is_shown: bool
    is_called: bool = False
    is_answered: bool = False


class Translation:
    def __init__(self, asked: Arguments, place: Place) -> None:
        self._asked, self._place = asked, place
        self.shown: list[ai.ModelMessage] = []  # what stands of all that was given out
        self.calls: list[Call] = []  # of the latest round
        self.usage, self.responses = RunUsage(), 0
        self._writing: list[ai.TextPart | ai.ThinkingPart] = []  # not yet recorded; the last is still open
        self._writing_at: object = None
        self._index = 0
        self._emitted = Counter[int]()
        self._withheld = False
        # A browser that only asks for the rest is given the run from its start, less what it has.
        self._is_catching_up = asked.from_a_browser and not (asked.said or place.known_through)
        self._text_it_has = _text_since_the_prompt(asked.history) if self._is_catching_up else ""

    def of(self, item: wire.Event) -> Events:
        fields, is_known = item.model_extra or {}, item.sequence <= self._place.known_through
        match item.type:
            case "start" | "turn_failed" | "turn_postponed":
                yield from self._retract(item)
            case "delta" | "thinking":
                yield from self._write(item.type, fields.get("index"), fields["text"])
            case "turn_interrupted":  # what it had written is kept
                yield from self._close([])
            case "emitted":
                yield from self._emit(fields.get("position", _TURN), [fields["event"]], fields["number"])
            case _ if "calls" in fields:
                yield from self._begin_round(item, fields, is_known)
            case _ if "tool_call_id" in fields and fields.get("position", len(self.calls)) < len(self.calls):
                events = [*self._about_a_call(item, fields)]
                yield from () if is_known else events
        if "usage" in fields and not is_known:
            self.usage.incr(uncounted(fields["usage"]))

    def ending(self, messages: Sequence[ai.ModelMessage], output_tool: str | None) -> Events:
        """An answer that waited for its check, and the call that carried the output."""
        at = max((at for at, message in enumerate(messages) if message.kind == "response"), default=0)
        parts = [part for message in messages[at:] for part in message.parts]
        if self._withheld:
            yield from self._close([part for part in parts if isinstance(part, ai.TextPart | ai.ThinkingPart)])
        in_the_round = {call.model_id for call in self.calls}
        for part in parts:
            if isinstance(part, ai.ToolCallPart) and part.tool_call_id not in in_the_round:
                yield from self._whole(part)
                yield ai.OutputToolCallEvent(part, args_valid=True)
            elif isinstance(part, ai.ToolReturnPart) and part.tool_call_id not in in_the_round:
                yield ai.OutputToolResultEvent(part)
        yield ai.FinalResultEvent(tool_name=output_tool, tool_call_id=None)

    # Text

    def _write(self, type: str, index: object, text: str) -> Events:
        if self._writing and self._writing_at == (type, index):
            yield from self._extend(text)
            return
        yield from self._end_part()
        self._writing_at = (type, index)
        self._writing.append(ai.TextPart(text) if type == "delta" else ai.ThinkingPart(text))
        yield ai.PartStartEvent(index=self._index, part=replace(self._writing[-1]))

    def _extend(self, text: str) -> Events:
        (part := self._writing[-1]).content += text
        delta = ai.TextPartDelta(text) if isinstance(part, ai.TextPart) else ai.ThinkingPartDelta(content_delta=text)
        yield from [ai.PartDeltaEvent(index=self._index, delta=delta)] if text else ()

    def _end_part(self) -> Events:
        if self._writing_at:
            yield ai.PartEndEvent(index=self._index, part=self._writing[-1])
            self._index, self._writing_at = self._index + 1, None

    def _whole(self, part: ai.ModelResponsePart) -> Events:
        yield ai.PartStartEvent(index=self._index, part=part)
        yield ai.PartEndEvent(index=self._index, part=part)
        self._index += 1

    def _close(self, rest: Sequence[ai.ModelResponsePart]) -> Events:
        yield from self._end_part()
        rest = [part for part in rest if not self._it_has(part)]
        for part in rest:
            yield from self._whole(part)
        parts, self._writing = [*self._writing, *rest], []
        self.shown += [ai.ModelResponse(parts)] if parts else []

    def _it_has(self, part: ai.ModelResponsePart) -> bool:
        text = part.content if isinstance(part, ai.TextPart | ai.ThinkingPart) else ""
        self._is_catching_up &= self._text_it_has.startswith(text)
        self._text_it_has = self._text_it_has.removeprefix(text)
        return self._is_catching_up

    def _retract(self, item: wire.Event) -> Events:
        if not self._writing:
            return
        yield from self._end_part()
        abandoned, self._writing, self._index = ai.ModelResponse(self._writing), [], 0
        if self._asked.from_a_browser:
            yield Retraction(kept=[*self._asked.history, *self.shown], options=self._asked.ui_options)
        else:
            reason = ai.ModelRequestAttempt(model_name="", outcome="error", timestamp=item.at, duration=timedelta())
            yield ai.ModelResponseRejectedEvent(
                response=abandoned, reason=reason, run_step=self.responses + 1, attempt=1
            )

    def _finish(self, item: wire.Event, parts: Sequence[ai.ModelResponsePart]) -> Events:
        """What was shown live stays only if the recorded response begins with it."""
        said = [part for part in parts if isinstance(part, ai.TextPart | ai.ThinkingPart) and part.content]
        said, live = said[: len(self._writing)], [(type(part), part.content) for part in self._writing]
        recorded = [(type(part), part.content) for part in said]
        if live and recorded[:-1] == live[:-1] and _begins(recorded[len(live) - 1 :], live[-1]):
            yield from self._extend(said[-1].content.removeprefix(live[-1][1]))
            parts = [part for part in parts if not any(part is each for each in said)]
        else:
            yield from self._retract(item)
        yield from self._close(parts)

    # Calls

    def _begin_round(self, item: wire.Event, fields: Json, is_known: bool) -> Events:
        [response] = codec.load([{"kind": "response", "parts": fields.get("parts", [])}])
        assert isinstance(response, ai.ModelResponse)
        self._withheld = item.type == "turn_completed" and "parts" not in fields
        if not is_known:
            self.responses += bool(fields.get("usage", {}).get("requests") or fields.get("cache_hit"))
            yield from self._finish(item, [part for part in response.parts if not isinstance(part, ai.ToolCallPart)])
            yield from self._emit(_TURN, fields.get("emitted", []))
        sent = {part.tool_call_id: part for part in response.tool_calls}
        self.calls = [self._call(item, call, sent.get(call["tool_call_id"]), is_known) for call in fields["calls"]]
        self._emitted.clear()
        events: list[ai.AgentStreamEvent] = []
        for call, about in zip(self.calls, fields["calls"], strict=True):
            events += self._answer(call, about) if "result" in about else ()
        events += self._show_the_next()
        self._index = 0 if not self.calls else self._index
        yield from () if is_known and self._place.is_steered else events

    def _call(self, item: wire.Event, about: Json, sent: ai.ToolCallPart | None, is_known: bool) -> Call:
        id = str(CallId(item.run_id, item.sequence, about["position"]))
        part = replace(sent or ai.ToolCallPart(about["tool"], about["arguments"]), tool_call_id=id)
        if is_known and self._place.is_steered and self._asked.from_a_browser:  # it is in an earlier message there
            return Call(part, about["tool_call_id"], is_shown=True, is_called=True, is_answered=True)
        had = [
            each for message in self._asked.history for each in message.parts if getattr(each, "tool_call_id", "") == id
        ]
        is_shown = bool(had) and (is_known or self._is_catching_up)
        is_answered = is_shown and any(isinstance(each, ai.ToolReturnPart) for each in had)
        is_called = is_shown if self._asked.from_a_browser else is_answered  # `ai` would draw it a second time
        return Call(part, about["tool_call_id"], is_shown, is_called, is_answered)

    def _about_a_call(self, item: wire.Event, fields: Json) -> Events:
        call = self.calls[fields["position"]]
        if item.type in ("approval_requested", "result_requested"):
            yield from self._show(call)
        yield from self._emit(fields["position"], fields.get("emitted", []))
        if "result" in fields:
            yield from self._answer(call, fields)
            yield from self._show_the_next()

    def _show_the_next(self) -> Events:
        """A later one may be behind a wait, and a browser would not go on while it showed a call with no result."""
        for call in [call for call in self.calls if not call.is_answered][:1]:
            yield from self._show(call)

    def _show(self, call: Call) -> Events:
        if not (call.is_shown or self._is_catching_up):  # the adapters drop an open call from the browser's copy
            yield from self._whole(call.part)
            self.shown.append(ai.ModelResponse([call.part]))
        if not call.is_called:
            yield ai.FunctionToolCallEvent(call.part, args_valid=True)
        call.is_shown = call.is_called = True

    def _answer(self, call: Call, fields: Json) -> Events:
        if call.is_answered:
            return
        yield from self._show(call)
        [result] = codec.load_parts([fields["result"] | {"tool_call_id": call.part.tool_call_id}])
        assert isinstance(result, ai.ToolReturnPart)
        if self._asked.from_a_browser and fields.get("raised"):  # an exception's text is not for a customer
            result.content = "The tool failed."
        call.is_answered, self._index, self._is_catching_up = True, 0, False
        self.usage.tool_calls += result.outcome == "success"
        self.shown.append(ai.ModelRequest([result]))
        yield ai.FunctionToolResultEvent(result)

    def _emit(self, position: int, events: Sequence[Json], first: int = 0) -> Events:
        """Each once, whether it comes live, from a second attempt, or with the step's end."""
        if position >= len(self.calls) or first > self._emitted[position]:
            return
        for stored in events[self._emitted[position] - first :]:
            self._emitted[position] += 1
            event: Any = typed.adapter(ai.CustomEvent).validate_python([stored])[0]
            if position != _TURN:
                yield from self._show(call := self.calls[position])
                event.tool_call_id = call.part.tool_call_id
            yield event


def _text_since_the_prompt(history: Sequence[ai.ModelMessage]) -> str:
    parts = [part for message in history for part in message.parts]
    since = [*takewhile(lambda part: not isinstance(part, ai.UserPromptPart), reversed(parts))][::-1]
    return "".join(part.content for part in since if isinstance(part, ai.TextPart | ai.ThinkingPart))


def _begins(recorded: list[tuple[Any, str]], live: tuple[Any, str]) -> bool:
    return any(kind is live[0] and text.startswith(live[1]) for kind, text in recorded)
