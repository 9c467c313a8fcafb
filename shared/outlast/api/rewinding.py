"""Take back the end of a thread, as editing a message or regenerating an answer does."""

from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.loop.stored import LoopTask


def rewound(first: Run, last: Run | None, task: LoopTask) -> LoopTask:
    """What the next run starts from. A call that was made is never taken back, or the model might make it again."""
    if not last or first.parent or (first.tenant, first.thread_id) != (last.tenant, last.thread_id):
        raise Problem(422, "invalid_request", f"body.rewind: {first.id} is not a run of this thread.")
    theirs = LoopTask.of(request.services.transcripts.of(first).task)
    before = {result for message in (*theirs.earlier, *theirs.history) for result in _results_in(message)}
    made = [index for index, message in enumerate(task.earlier) if _results_in(message) - before]
    if not made:
        return LoopTask(earlier=theirs.earlier, earlier_at=theirs.earlier_at, history=theirs.history)
    kept = task.earlier[: made[-1] + 1]
    prompts = [part["content"] for message in kept for part in message["parts"] if part["part_kind"] == "user-prompt"]
    is_said = task.input in prompts[-1:] or (first.id == last.id and task.input == theirs.input)
    return LoopTask(earlier=kept, input=None if is_said else task.input)


def _results_in(message: Json) -> set[tuple[str, str]]:
    """Of the calls that may have run. A model's ids can repeat, so the time is part of each."""
    results = (part for part in message["parts"] if part["part_kind"] == "tool-return")
    return {
        (part["tool_call_id"], part.get("timestamp", "")[:19])
        for part in results
        if part.get("outcome") not in ("denied", "skipped")
    }
