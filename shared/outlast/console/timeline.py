"""A run's events, as a person would tell them."""

from collections import defaultdict
from collections.abc import Iterable

from outlast.engine.workflow import Json
from outlast.wire import Event

# A title, filled from the event's fields, and a tone. An event that is not here is shown by its type.
_TITLES = {
    "run_started": ("Started", ""),
    "start_due": ("Its time came", ""),
    "steered": ("The user added", ""),
    "turn_completed": ("Model turn", ""),
    "turn_failed": ("The model call failed", "failed"),
    "turn_postponed": ("Waiting for the {waiting_for}", "warn"),
    "turn_interrupted": ("The reply broke off", "warn"),
    "approval_requested": ("Asked a person about {tool}", "warn"),
    "result_requested": ("Asked the client to run {tool}", "warn"),
    "wait_answered": ("Answered by {by}: {decision}", ""),
    "wait_expired": ("No answer came in time", "warn"),
    "tool_completed": ("Tool {tool}: {outcome}", ""),
    "tool_postponed": ("A call is put off: {waiting_for}", "warn"),
    "history_repaired": ("The provider refused the history, so less of it is sent", "warn"),
    "tool_failed": ("A tool failed the run", "failed"),
    "task_abandoned": ("Gave up on a {task} step, whose worker was lost in every attempt", "failed"),
    "delegation_requested": ("Delegating to {peer}", ""),
    "step_opened": ("Waiting for a {waits_for}: {name}", ""),
    "step_completed": ("{name}: {outcome}", ""),
    "step_dropped": ("No longer waiting for {name}", ""),
    "callback_kept": ("An answer from {by} came early, and is kept", ""),
    "deps_changed": ("A change to the deps was lost", "warn"),
    "child_started": ("Child started", ""),
    "child_changed": ("Child {status}", ""),
    "answer_rejected": ("The answer was rejected", "warn"),
    "cancel_requested": ("Cancelled by {by}", "warn"),
    "run_ended": ("Ended: {stop}", ""),
}
_HIDDEN = ("prepared", "wait_opened", "answered", "bound_reached", "planned", "job_ended", "entry_ended", "step_due")


def timeline_of(events: Iterable[Event]) -> list[Json]:
    return [_entry(event, event.model_extra or {}) for event in events if event.type not in _HIDDEN]


def _entry(event: Event, fields: Json) -> Json:
    title, tone = _TITLES.get(event.type, (event.type.replace("_", " ").capitalize(), ""))
    known = {"stop": fields.get("status"), "outcome": "done"} | {name: value for name, value in fields.items() if value}
    title = title.format_map(defaultdict(lambda: "unknown", known))
    if event.type == "turn_failed" and "retry_after" in fields:
        title += f"; retried after {fields['retry_after']:g} s"
    if "cache_hit" in fields:
        title += " (from the cache)"
    usage, failed = fields.get("usage", {}), fields.get("outcome", "success") != "success"
    texts = (known.get(name) for name in ("text", "input", "arguments", "reason", "output"))
    return {
        "at": event.at,
        "title": title,
        "tone": "warn" if failed else fields["status"] if event.type == "run_ended" else tone,
        "lost": "attempt" in fields and event.type not in ("task_abandoned", "approval_requested"),
        "child": f"{event.run_id}:{fields['child']}" if "child" in fields and event.type.startswith("child") else None,
        "text": next(filter(None, texts), fields.get("failure", {}).get("message")),
        "tokens": usage.get("input_tokens", 0) + usage.get("output_tokens", 0),
        "cost": usage.get("cost_usd_micros"),
    }
