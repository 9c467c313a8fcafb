"""What the full stream adds to a run's events: each response's parts, and each call's id, arguments and result."""

from outlast.api.keys import SQL
from outlast.engine import history
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop.round import CallRecord, Round
from outlast.loop.transcript import reply_parts


class Details:
    """It must be given consecutive events, but may begin anywhere."""

    def __init__(self, engine: Engine, run: Run) -> None:
        self._engine, self._run_id = engine, run.id
        self._round: Round | None = None
        self._knows_the_round = False

    def of(self, event: StoredEvent) -> Json:
        if event.type == "turn_completed" or "resumed" in event.data:
            return self._begin(event)
        if "position" not in event.data and event.type not in ("wait_answered", "wait_expired"):
            return {}
        if not self._knows_the_round:
            self._catch_up(event.sequence)
        if not self._round or (position := self._round.position_of(event)) is None:
            return {}
        self._round.apply(event, payload := history.payload_of(self._engine, self._run_id, event))
        return self._call(position) | _emitted(payload) | {"raised": "raised" in event.data}

    def _catch_up(self, sequence: int) -> None:
        self._knows_the_round = True
        if began := self._engine.database.one(SQL["round_began"], run_id=self._run_id, before=sequence):
            for event in history.read(self._engine, self._run_id, began["sequence"] - 1, sequence - 1):
                self.of(event)

    def _begin(self, event: StoredEvent) -> Json:
        payload, self._knows_the_round = history.payload_of(self._engine, self._run_id, event), True
        if resumed := payload.get("resumed"):
            self._round = Round.resumed(resumed["round"]) if resumed["round"] else None
            parts = resumed["messages"][-1]["parts"] if self._round else []
            planned, fields = event.data["resumed"]["calls"], {}
        else:
            parts, planned = reply_parts(event, payload), event.data.get("calls", [])
            self._round = Round(0, [*map(CallRecord.of, payload["calls"])], event.at, planned)
            fields = _emitted(payload) | ({} if "unchecked" in event.data else {"parts": parts})
        sent = {part["tool_call_id"]: part["args"] for part in parts if part["part_kind"] == "tool-call"}
        calls = [self._call(position) | {"status": call["status"]} for position, call in enumerate(planned)]
        return fields | {"calls": [call | {"arguments": sent.get(call["tool_call_id"])} for call in calls]}

    def _call(self, position: int) -> Json:
        assert self._round
        call = self._round.calls[position]
        result = {"result": self._round.parts_of(call, None)[0]} if call.is_finished else {}
        return {"position": position, "tool_call_id": call.id, "tool": call.tool} | result


def _emitted(payload: Json) -> Json:
    return {name: payload[name] for name in ("emitted", "not_emitted") if name in payload}
