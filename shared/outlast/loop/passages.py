"""The messages that a named agent's op begins with. Each is stored once, and the op's task says where."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import to_json

from outlast.engine import history
from outlast.engine.codec import owner_of
from outlast.engine.core import Engine
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Hook, Json
from outlast.loop.manifest import SQL
from outlast.loop.stored import LoopTask


@dataclass(frozen=True)
class Stored:
    task: LoopTask
    hook: Hook  # stores the messages that are new


def store(engine: Engine, op: Run, window: Sequence[Json], holders_task: Json) -> Stored:
    holder = LoopTask.of(holders_task)
    places = [(number, index) for number, start, stop in holder.passages for index in range(start, stop)]
    known = dict(zip(map(to_json, holder.earlier), places, strict=False))
    new: list[Json] = []
    spans: list[list[int]] = []
    for message in window:
        number, index = known.get(to_json(message), (op.number, len(new)))
        new += [message] if number == op.number else []
        if spans and spans[-1][::2] == [number, index]:
            spans[-1][2] += 1
        else:
            spans.append([number, index, index + 1])
    first = min((number for number, _ in places), default=op.number)
    payload = b64encode(engine.codec.encode(op.id, new, inline=True)).decode()
    return Stored(LoopTask(passages=spans), Hook("add_passage", {"first": first, "payload": payload}))


def payload_of(engine: Engine, run_id: str, event: StoredEvent) -> Json:
    """With the messages that its task points at."""
    payload = history.payload_of(engine, run_id, event)
    if event.type != "prepared" or not (spans := LoopTask.of(payload["task"]).passages):
        return payload
    rows = engine.database.all(SQL["read_passages"], owner=owner_of(run_id), numbers=[span[0] for span in spans])
    passages = {row["number"]: engine.codec.decode(run_id, row["payload"]) for row in rows}
    if missing := {span[0] for span in spans} - passages.keys():
        raise history.broken(engine, run_id, f"passage {min(missing)} of the conversation is missing")
    earlier = [message for number, start, stop in spans for message in passages[number][start:stop]]
    return payload | {"task": payload["task"] | LoopTask(earlier=earlier)}
