"""A retry of all that match: a batch, a pause, and the next batch. Pure."""

from collections import Counter

from pydantic import TypeAdapter

from outlast.engine.workflow import Command, End, Event, Json, StartActivity, Workflow
from outlast.loop.flow import TOOL_ATTEMPTS

PAUSE_AFTER_LOST_WORKERS = 60


def _decide(state: Json | None, event: Event) -> tuple[Json, list[Command]]:
    data, state = event.data, state or {"after": 0, "retried": 0, "refused": {}}
    if event.type == "retried":
        refused: Json = dict(Counter(state["refused"]) + Counter(data["refused"]))
        state = state | {"after": data["after"], "retried": state["retried"] + data["retried"], "refused": refused}
        if data["pause"] is None:
            return state, [End("completed", "completed")]
    elif event.type not in ("run_started", "task_abandoned"):
        return state, []
    pause = PAUSE_AFTER_LOST_WORKERS if event.type == "task_abandoned" else data.get("pause", 0)
    return state, [StartActivity(f"retries:{event.sequence}", "retries", "tool", TOOL_ATTEMPTS, delay=pause)]


RETRIES = Workflow("retries", TypeAdapter(Json), _decide)
