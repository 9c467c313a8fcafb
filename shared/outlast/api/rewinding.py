"""Take back the end of a thread, as editing a message or regenerating an answer does."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, Self

from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.loop.manifest import Kind
from outlast.loop.stored import LoopTask
from outlast.loop.transcript import Transcript

_URL_SAFE = str.maketrans("+/", "-_", "=")
_OUTPUT_WAS_TAKEN = "Final result processed."  # an output tool's result


class _Prompt(NamedTuple):
    """Without the spelling of its time and its files, which changes once a turn has carried it."""

    items: tuple[str, ...]
    at: datetime | None

    @classmethod
    def of(cls, part: Json) -> Self:
        content, at = part["content"], part.get("timestamp")
        items = (
            item if isinstance(item, str) else item.get("url") or str(item.get("data")).translate(_URL_SAFE)
            for item in (content if isinstance(content, list) else [content])
        )
        return cls(tuple(items), at and datetime.fromisoformat(at))


def rewound(first: Run, input_id: str | None, last: Run | None, task: LoopTask, kind: Kind) -> Json:
    """What the next run starts from. A call that was made is never taken back, or the model might make it again."""
    if not last or first.parent or (first.tenant, first.thread_id) != (last.tenant, last.thread_id):
        raise Problem(422, "invalid_request", f"body.rewind: {first.id} is not a run of this thread.")
    transcript = request.services.transcripts.of(first)
    theirs = LoopTask.of(transcript.task)
    before = _before_steer(first, transcript, input_id) if input_id else [*theirs.earlier, *theirs.history]
    known = {result for message in before for result in _effects_in(message, kind)}
    made = [index for index, message in enumerate(task.earlier) if _effects_in(message, kind) - known]
    kept = task.earlier[: made[-1] + 1] if made else before
    prompts, old = _prompts_in(kept), {*_prompts_in(before)}
    standing = [prompt for prompt in prompts if prompt not in old]
    standing += prompts[-1:] if kept and kept[-1]["kind"] == "request" else []  # it has no answer yet
    is_said = task.input is not None and (
        _Prompt.of({"content": task.input}).items in (prompt.items for prompt in standing)
        or (made and not input_id and first.id == last.id and task.input == theirs.input)  # but since compacted
    )
    input = LoopTask(input=None) if is_said else LoopTask()
    if made or input_id:
        return LoopTask(earlier=kept) | input
    return LoopTask(earlier=theirs.earlier, earlier_at=theirs.earlier_at, history=theirs.history) | input


def _before_steer(run: Run, transcript: Transcript, input_id: str) -> list[Json]:
    """One that has been compacted away leaves the whole conversation."""
    if input_id not in transcript.steer_ids:
        raise Problem(422, "invalid_request", f"body.rewind_input_id: {run.id} has no steer with this id.")
    steer = _Prompt.of([*transcript.carried_steers, *transcript.steers][transcript.steer_ids.index(input_id)])
    messages = transcript.to_go_on_from(run)
    for at, message in reversed([*enumerate(messages)]):
        for index, part in enumerate(message["parts"]):
            if part["part_kind"] == "user-prompt" and _Prompt.of(part) == steer:
                return messages[:at] + ([message | {"parts": message["parts"][:index]}] if index else [])
    return messages


def _prompts_in(messages: Sequence[Json]) -> list[_Prompt]:
    return [_Prompt.of(part) for message in messages for part in message["parts"] if part["part_kind"] == "user-prompt"]


def _effects_in(message: Json, kind: Kind) -> set[tuple[str, str]]:
    """The calls that may have changed something. A model's ids can repeat, so the time is part of each."""
    results = (part for part in message["parts"] if part["part_kind"] == "tool-return")
    return {
        (part["tool_call_id"], part.get("timestamp", "")[:19])
        for part in results
        if part.get("outcome") not in ("denied", "skipped")
        and part["tool_name"] not in kind.read_only_tools
        and part["content"] != _OUTPUT_WAS_TAKEN
    }
