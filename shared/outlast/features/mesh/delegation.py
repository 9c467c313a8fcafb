"""The `delegate` tool: its two steps, and which of a turn's calls run together."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from pydantic_ai import CallDeferred, Tool

from outlast.engine import history, runs
from outlast.engine.keyring import Erased
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.mesh import MeshFacts, MeshOptions, MeshTask
from outlast.logs import logger
from outlast.loop.feature import task_for
from outlast.loop.hooks import BuiltIn, JudgedCall, Offered, Recorded, StepHooks
from outlast.loop.names import KIND_PATTERN
from outlast.loop.policy import Verdict
from outlast.loop.results import MARKER
from outlast.loop.round import CallRecord
from outlast.loop.step import Step
from outlast.loop.stored import DELEGATE, LoopTask
from outlast.text import as_text, first_bytes

NAME = "delegate"
_SCHEMA = {
    "type": "object",
    "properties": {
        "agent": {"type": "string"},
        "task": {"type": "string", "description": "All that it needs to know."},
    },
    "required": ["agent", "task"],
    "additionalProperties": False,
}
_REFUSALS = {
    "invalid_arguments": "The arguments must be exactly `agent` and `task`, both text.",
    "not_permitted": "Your mandate does not include that agent.",
    "unknown_peer": "There is no such agent.",
    "cycle": "That agent is already above you, or is you.",
    "depth_exceeded": "Delegation may go no deeper.",
    "fan_out_exhausted": "No delegations are left.",
    "model_forbidden": "Your mandate does not allow that agent's model.",
    "budget_exhausted": "No tokens are left to give it.",
    "deadlock": "That agent is waiting on you.",
    "peer_unavailable": "That agent is not live, or its inbox is full.",
}
_ERRORS = {
    "reply_timeout": "No reply came in time. The agent will still handle the message.",
    "failed": "The agent failed to handle the message.",
    "cancelled": "The agent's work on the message was cancelled.",
}


def _defer(**arguments: object) -> None:
    raise CallDeferred


class OfferDelegation(StepHooks):
    def __init__(self) -> None:
        self.asked: dict[int, object] = {}  # the arguments of the turn's `delegate` calls, by position
        self.truncated = False

    def offer(self, step: Step) -> Offered | None:
        if (peers := MeshTask.of(step.task).peers) is None:
            return None
        listed = "".join(f"\n- {name}: {description}".rstrip(": ") for name, description in peers.items())
        about = f"Hand a task to another agent, and get its answer. It sees nothing of this conversation.{listed}"
        tool = Tool.from_schema(_defer, NAME, about, _SCHEMA)
        tool.metadata = {"effect": "internal"}
        # It is harmless because a delegate is confined in its turn.
        offered = Offered(tools=[BuiltIn(tool, offered=bool(peers), needs_mandate=False, harmless=True)])
        if not (record := step.claim.task.input.get("delegation")):
            return offered
        answer, self.truncated = _result(step, record)
        return replace(offered, answer=answer, whole_results=True)

    def instead(self, step: Step) -> list[Outcome] | None:
        """With no peers the model was not offered the tool, so the agent could not run it."""
        if MeshTask.of(step.task).peers != {} or not (call := _first_step_of(step)):
            return None
        return [_request(step, step.transcript.arguments_of(call))]

    def overrule(self, step: Step, call: JudgedCall, verdict: Verdict) -> None:
        if call.name == NAME:
            self.asked[call.position] = call.sent

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        first = outcomes[0]
        if MeshTask.of(step.task).peers is None:
            return None
        if step.is_turn:
            return Recorded(calls=_batches(step, self.asked, first.data.get("calls", ())))
        if record := step.claim.task.input.get("delegation"):
            data = {"truncated_answer_to": record["request"]} if self.truncated else {}
            if "child" in record and not step.state.calls[step.position].lane:
                data["lone_child"] = f"{step.claim.run.id}:{record['child']}"
            return Recorded(data=data)
        if first.type == "result_requested" and first.payload and _first_step_of(step):
            return Recorded(last=_request(step, first.payload["arguments"]))
        return None


def _first_step_of(step: Step) -> CallRecord | None:
    """The `delegate` call that this step only asks for."""
    if step.is_turn or not step.transcript.round or "delegation" in step.claim.task.input:
        return None
    return call if (call := step.transcript.round.calls[step.position]).tool == NAME else None


def _understood(arguments: object) -> tuple[str | None, str]:
    """The peer's name, as it may be stored in the clear, and the task."""
    with suppress(ValueError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    match arguments:
        case {"agent": str(name), "task": str(task), **rest} if task.strip() and not rest:
            return name if re.fullmatch(KIND_PATTERN, name) else "_invalid", task
    return None, ""


def _request(step: Step, arguments: object) -> Outcome:
    name, task = _understood(arguments)
    own = LoopTask(input=task) | MeshTask(kinds_above=[*MeshTask.of(step.task).kinds_above, step.claim.run.kind])
    payload = {"input": task, "for_the_child": task_for(DELEGATE, step.task) | step.offered.child_task | own}
    return Outcome("delegation_requested", {"position": step.position, "peer": name}, payload)


def _batches(step: Step, asked: Mapping[int, object], calls: Sequence[Json]) -> dict[int, Json]:
    """By position: the lane that a call shares with its batch, or why it runs alone."""
    size, narrowed = step.options(MeshOptions).parallel_children, MeshTask.of(step.task).parallel_children
    size = size if narrowed is None else min(size, narrowed)
    if size < 2 or not calls or JobFacts.of(step.facts).effects is not None:
        return {}
    eligible, placed = [], {}
    for position in (position for position in asked if calls[position]["status"] != "finished"):
        if calls[position]["status"] == "waiting":
            placed[position] = _runs_alone(step, "gated")
        elif "agent_id" in MeshFacts.of(step.facts).peers.get(_understood(asked[position])[0] or "", ()):
            placed[position] = _runs_alone(step, "durable_peer")
        else:
            eligible.append(position)
    for _, neighbours in groupby(enumerate(eligible), key=lambda pair: pair[1] - pair[0]):
        positions = [position for _, position in neighbours]
        for first, *rest in (positions[start : start + size] for start in range(0, len(positions), size)):
            if rest:
                placed |= {position: {"lane": f"batch:{first}"} for position in (first, *rest)}
            else:
                reason = "bound_reached" if positions[1:] else "not_consecutive" if eligible[1:] else "single_call"
                placed[first] = _runs_alone(step, reason)
    return placed


def _runs_alone(step: Step, reason: str) -> Json:
    logger.debug("a delegation runs alone", extra={"run_id": step.claim.run.id, "serial": reason})
    return {"facts": {"serial": reason}}


def _result(step: Step, record: Json) -> tuple[Json, bool]:
    """With whether the peer's answer was cut."""
    name, stop = record["chain"][-1], record.get("stop")
    if verdict := record.get("refusal") or (stop if stop in _REFUSALS else None):  # a durable peer's own
        return {"error": json.dumps({"agent": name, "error": _REFUSALS[verdict], "verdict": verdict})}, False
    whole = _answer_of(step, record)
    answer = _cut(step, whole or "", MeshFacts.of(step.facts).peers[name]["answer_limit"])
    if truncated := answer != (whole or ""):
        logger.warning("a peer's answer was cut", extra={"run_id": step.claim.run.id, "peer": name})
    result: Json = {"agent": name, "answer": answer, "stop": stop, "truncated": truncated}
    if "child" not in record:
        result["error"] = _ERRORS.get(stop or "", "The agent has been erased." if whole is None else None)
    return {"result": result}, truncated


def _answer_of(step: Step, record: Json) -> str | None:
    run_id = f"{step.claim.run.id}:{record['child']}" if "child" in record else record.get("run_id")
    with suppress(Erased):
        if run := run_id and runs.find(step.engine, run_id):
            return as_text(history.result_of(step.engine, run).get("output", ""))
    return None


def _cut(step: Step, answer: str, limit: int | None) -> str:
    kept = answer[: limit or step.harness.tool_output_limit or None]
    kept = first_bytes(kept, step.state.limits.max_request_bytes // 6 or None)
    return answer if kept == answer else kept + MARKER
