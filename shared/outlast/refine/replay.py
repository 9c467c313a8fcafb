"""An evaluation is an ordinary run whose model and policy are live, and whose tools' outcomes are its source's."""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import ModelResponse, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability

from outlast.agents.ops import AfterTheInput
from outlast.bridge.messages import json_size
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.policy import Deny, Verdict
from outlast.loop.round import error_part
from outlast.loop.skills import LOAD_SKILL
from outlast.loop.step import Proceed, Setup, Step
from outlast.loop.transcript import Transcript
from outlast.refine import recording
from outlast.refine.recording import Call, Recording, as_arguments

STUB = "This call has no recorded outcome, and no tool runs in an evaluation."
EXTRA_TURNS = 8

_sources: WeakKeyDictionary[Transcript, Recording] = WeakKeyDictionary()  # each as long as its evaluation is warm


def begin_as_the_source_did(step: Step, proceed: Proceed) -> list[Outcome]:
    """For a probe too. It may replace the definition."""
    facts = step.state.facts
    if not facts.keys() & {"replay", "probe"}:
        return proceed()
    changes = dict.fromkeys(("deliver", "response_cache", "episodes"))
    step.definition = replace(step.definition, profile=step.profile.model_copy(update=changes))
    step.last_setups.append(_restore)
    return proceed()


def _restore(step: Step, setup: Setup) -> None:
    task = step.transcript.task | setup.task
    step.kept |= task.get("kept", {})
    if "replay" not in task:
        return
    source = recording.load(step.engine, task["replay"])
    if "delegated" in step.state.facts:  # a job has given a root all this
        route = task["models"].get(step.claim.run.kind)
        step.facts |= {"route": route} if route else {}
    setup.task.setdefault("max_turns", len(source.turns) + EXTRA_TURNS)
    setup.said |= {
        f"replay:0:{index}": said for index, said in enumerate(source.turns[0].steers if source.turns else ())
    }


def replay_tools(step: Step, proceed: Proceed) -> list[Outcome]:
    """It comes last, so that it has every verdict, and nothing after it can run a tool."""
    task = step.transcript.task
    if "kept" in task and step.is_turn and not step.transcript.messages:
        step.opening.capabilities.append(AfterTheInput(step))
    if "replay" not in step.state.facts or not step.state.prepared:
        return proceed()
    if step.transcript not in _sources:
        _sources[step.transcript] = recording.load(step.engine, task["replay"])
    source = _sources[step.transcript]
    if step.is_turn:
        capped = step.state.turns >= task["max_turns"]
        return [Outcome("bound_reached", {"stop": "turn_cap_reached"})] if capped else _turn(step, proceed, source)
    if "delegation" in step.claim.task.input:  # a child that was evaluated in its turn
        return proceed()
    return _call(step, proceed, source)


def _turn(step: Step, proceed: Proceed, source: Recording) -> list[Outcome]:
    ahead = source.turns[step.state.turns : step.state.turns + 2]
    matcher = _Matcher(step, ahead[0].calls if ahead else [])
    step.opening.capabilities.append(matcher)
    step.judges.append(matcher.judge)
    first, *rest = proceed()
    if first.type != "turn_completed":
        return [first, *rest]
    first.data["decisions"] = matcher.decisions + ["deny"] * (len(step.requested) - len(matcher.decisions))
    steers = [
        Outcome("steered", {"id": f"replay:{step.state.turns + 1}:{index}", "by": "outlast"}, {"input": said})
        for turn in ahead[1:]
        for index, said in enumerate(turn.steers)
    ]
    return [first, *steers, *rest]


@dataclass
class _Matcher(AbstractCapability[Any]):
    step: Step
    recorded: list[Call]
    decisions: list[str] = field(default_factory=list)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        for position, made in enumerate(response.tool_calls):
            same = [call for call in self.recorded[position : position + 1] if _is(call, made.tool_name, made.args)]
            made.tool_call_id = same[0].record.id if same else f"eval_{self.step.state.turns}_{position}"
        return response

    def judge(self, name: str, tool: ToolDefinition | None, verdict: Verdict, nested: bool) -> Verdict:
        """No wait opens. A call that kept its id keeps what became of its approval."""
        id = self.step.requested[len(self.decisions)].id
        self.decisions.append("deny" if isinstance(verdict, Deny) else verdict)
        if verdict != "ask":
            return verdict
        same = next((call.record for call in self.recorded if call.record.id == id), None)
        if same and same.decision:
            return "allow"
        return Deny(
            same.error[1] if same and same.signal and same.error else "Not run: no approval came before the deadline."
        )


def _is(call: Call, tool: str, arguments: object) -> bool:
    return (call.tool, call.arguments) == (tool, as_arguments(arguments))


def _call(step: Step, proceed: Proceed, source: Recording) -> list[Outcome]:
    round, position = step.transcript.round, step.claim.task.input["position"]
    assert round
    made = round.calls[position]
    if made.tool == LOAD_SKILL.name:  # it is ours, and only reads the candidate's own skills
        return proceed()
    arguments = next(
        part["args"] for part in step.transcript.messages[-1]["parts"] if part.get("tool_call_id") == made.id
    )
    calls = [call for recorded in source.rounds[round.step : round.step + 1] for call in recorded]
    matches = [call for call in [*calls[position : position + 1], *calls] if _is(call, made.tool, arguments)]
    same = next((call for call in matches if call.has_outcome), None)
    if same and same.failure:
        return [Outcome("tool_failed", {"position": position, "code": same.failure["code"]}, {"failure": same.failure})]
    if same and same.child and not same.record.decision:
        step.for_a_child |= {"replay": same.child, "models": step.transcript.task["models"]}
        return proceed()
    parts = same.parts if same else [error_part(made.id, made.tool, "failed", STUB, round.at)]
    parts = [part | {"tool_call_id": made.id} if "tool_call_id" in part else part for part in parts]
    step.new_labels |= {*same.labels} if same else set()
    data: Json = {"position": position, "tool": made.tool if made.fingerprint else None, "outcome": parts[0]["outcome"]}
    data |= {"bytes": json_size(parts), "digest": step.digest([part.get("content") for part in parts])}
    payload = {"effects": {}, **((same and same.result) or {}), "parts": parts}
    return [Outcome("tool_completed", data | {"replay": "replayed" if same else "stubbed"}, payload)]
