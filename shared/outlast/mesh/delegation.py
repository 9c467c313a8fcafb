"""The `delegate` tool: its two steps, and which of a turn's calls run together."""

import json
import re
from contextlib import suppress
from itertools import groupby

from pydantic_ai import CallDeferred, Tool

from outlast.engine import history, runs
from outlast.engine.keyring import Erased
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.logs import logger
from outlast.loop.mandate import KIND_PATTERN
from outlast.loop.results import MARKER
from outlast.loop.step import Proceed, Step
from outlast.mesh.authority import task_for_a_child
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


def offer_delegation(step: Step, proceed: Proceed) -> list[Outcome]:
    if "peers" not in step.transcript.task:
        return proceed()
    step.opening.toolbox.reserved.add(NAME)
    if peers := step.transcript.task["peers"]:
        listed = "".join(f"\n- {name}: {description}".rstrip(": ") for name, description in peers.items())
        about = f"Hand a task to another agent, and get its answer. It sees nothing of this conversation.{listed}"
        tool = Tool.from_schema(_defer, NAME, about, _SCHEMA)
        tool.metadata = {"effect": "internal"}
        step.opening.toolbox.built_in.append(tool)
    if step.is_turn:
        outcomes = proceed()
        _form_batches(step, outcomes[0])
        return outcomes
    assert step.transcript.round
    input = step.claim.task.input
    if "delegation" in input:
        return _give_the_result(step, proceed, input["delegation"])
    if (call := step.transcript.round.calls[input["position"]]).tool != NAME:
        return proceed()
    if not peers:  # the model was not offered the tool
        sent = (part["args"] for part in step.transcript.messages[-1]["parts"] if part.get("tool_call_id") == call.id)
        return [_request(step, next(sent))]
    first, *rest = proceed()
    return [
        _request(step, first.payload["arguments"]) if first.type == "result_requested" and first.payload else first,
        *rest,
    ]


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
    data = {"position": step.claim.task.input["position"], "peer": name}
    return Outcome("delegation_requested", data, {"input": task, "for_the_child": task_for_a_child(step, task)})


def _form_batches(step: Step, turn: Outcome) -> None:
    size = min(step.profile.parallel_children, step.transcript.task.get("parallel_children", 16))
    if size < 2 or not (calls := turn.data.get("calls")):
        return
    eligible = []
    for position, (call, asked) in enumerate(zip(calls, step.requested, strict=True)):
        if asked.name != NAME or call["status"] == "finished":
            continue
        if call["status"] == "waiting":
            _runs_alone(step, call, "gated")
        elif "agent_id" in step.state.facts["peers"].get(_understood(asked.sent)[0], ()):
            _runs_alone(step, call, "durable_peer")
        else:
            eligible.append(position)
    for _, neighbours in groupby(enumerate(eligible), key=lambda pair: pair[1] - pair[0]):
        positions = [position for _, position in neighbours]
        for first, *rest in (positions[start : start + size] for start in range(0, len(positions), size)):
            for position in (first, *rest) if rest else ():
                calls[position]["lane"] = f"batch:{first}"
            if not rest:
                reason = "bound_reached" if positions[1:] else "not_consecutive" if eligible[1:] else "single_call"
                _runs_alone(step, calls[first], reason)


def _runs_alone(step: Step, call: Json, reason: str) -> None:
    call.setdefault("facts", {})["serial"] = reason
    logger.debug("a delegation runs alone", extra={"run_id": step.claim.run.id, "serial": reason})


def _give_the_result(step: Step, proceed: Proceed, record: Json) -> list[Outcome]:
    name, stop, truncated = record["chain"][-1], record.get("stop"), False
    if verdict := record.get("refusal") or (stop if stop in _REFUSALS else None):  # a durable peer's own
        step.answer = {"error": json.dumps({"agent": name, "error": _REFUSALS[verdict], "verdict": verdict})}
    else:
        whole = _answer_of(step, record)
        answer = _cut(step, whole or "", step.state.facts["peers"][name]["answer_limit"])
        if truncated := answer != (whole or ""):
            logger.warning("a peer's answer was cut", extra={"run_id": step.claim.run.id, "peer": name})
        result: Json = {"agent": name, "answer": answer, "stop": stop, "truncated": truncated}
        if "child" not in record:
            result["error"] = _ERRORS.get(stop or "", "The agent has been erased." if whole is None else None)
        step.answer = {"result": result}
    step.cuts_results = False
    outcomes = proceed()
    if "child" in record and not step.state.calls[step.claim.task.input["position"]].lane:
        outcomes[0].data["lone_child"] = f"{step.claim.run.id}:{record['child']}"
    if truncated:
        outcomes[0].data["truncated_answer_to"] = record["request"]
    return outcomes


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
