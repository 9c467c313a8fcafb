"""An evaluation is an ordinary run whose model and policy are live, and whose tools' outcomes are its source's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.capabilities import AbstractCapability

from outlast.engine.worker import Outcome
from outlast.features.jobs import JobFacts
from outlast.features.mesh import MeshFacts
from outlast.features.refine import RefineFacts, RefineTask, recording
from outlast.features.refine.recording import Call, Recording, as_arguments
from outlast.features.skills import LOAD_SKILL
from outlast.loop.call import result_data
from outlast.loop.hooks import JudgedCall, Offered, Prepared, Recorded, Resolved, StepHooks
from outlast.loop.policy import Deny, Question, Verdict
from outlast.loop.reminders import RemindAfterTheInput
from outlast.loop.round import error_part
from outlast.loop.step import Step
from outlast.loop.stored import REPLAY, LoopFacts
from outlast.loop.tools import effect_of
from outlast.loop.transcript import Transcript

STUB = "This call has no recorded outcome, and no tool runs in an evaluation."
EXTRA_TURNS = 8

_sources: WeakKeyDictionary[Transcript, Recording] = WeakKeyDictionary()  # each as long as its evaluation is warm


class RunAgain(StepHooks):
    """For a probe too, which begins as its source did."""

    def __init__(self) -> None:
        self.source: Recording | None = None  # in an evaluation
        self.same: Call | None = None  # the recorded call that a tool step stands for
        self.decisions: list[str] = []  # on the turn's calls

    def resolve(self, step: Step) -> Resolved | None:
        return Resolved(heirs=[REPLAY]) if RefineFacts.of(step.facts).replay else None

    def prepare(self, step: Step) -> Prepared | None:
        if not (RefineFacts.of(step.facts).replay or JobFacts.of(step.facts).probe):
            return None
        if not (task := RefineTask.of(step.task)).replay:
            return Prepared(kept=task.kept or {})
        turns = recording.load(step.engine, task.replay).turns
        route = MeshFacts.of(step.facts).delegated and task.models.get(step.claim.run.kind)  # a job gave a root its own
        return Prepared(
            facts=LoopFacts(route=route) if route else {},
            task=RefineTask(max_turns=task.max_turns or len(turns) + EXTRA_TURNS),
            said={f"replay:0:{index}": said for turn in turns[:1] for index, said in enumerate(turn.steers)},
            kept=task.kept or {},
        )

    def offer(self, step: Step) -> Offered | None:
        task, capabilities = RefineTask.of(step.task), list[Any]()
        if task.kept is not None and step.is_turn and not step.transcript.messages:
            capabilities.append(RemindAfterTheInput())
        if task.replay:
            if step.transcript not in _sources:
                _sources[step.transcript] = recording.load(step.engine, task.replay)
            self.source = _sources[step.transcript]
            if step.is_call:
                self.same = _same_call(step, self.source)
                return Offered(child_task=RefineTask(replay=self.same.child) if self.same and self.same.child else {})
            capabilities += _KeepIds(step.state.turns, self._recorded_calls(step)), _SkipOutputFunctions(self.source)
        return Offered(capabilities=capabilities) if capabilities else None

    def instead(self, step: Step) -> list[Outcome] | None:
        if not self.source:
            return None
        if not step.is_call:
            capped = step.state.turns >= (RefineTask.of(step.task).max_turns or 0)
            return [Outcome("bound_reached", {"stop": "turn_cap_reached"})] if capped else None
        # A child is evaluated in its turn, and then its answer is the call's result.
        return None if step.offered.answer else _replayed(step, self.same)

    def judge(self, step: Step, call: JudgedCall) -> Verdict | None:
        acts = self.source and call.by_provider and call.tool and effect_of(call.tool) != "read_only"
        return Deny("No tool acts in an evaluation.") if acts else None

    def overrule(self, step: Step, call: JudgedCall, verdict: Verdict) -> Verdict | None:
        """No wait opens. A call that kept its id keeps what became of its approval."""
        if not (self.source and step.is_turn):
            return None
        self.decisions.append("deny" if isinstance(verdict, Deny) else "allow" if verdict == "allow" else "ask")
        if not isinstance(verdict, Question):
            return None
        same = next((each.record for each in self._recorded_calls(step) if each.record.id == call.id), None)
        if same and same.decision:
            return "allow"
        return Deny(
            same.error[1] if same and same.signal and same.error else "Not run: no approval came before the deadline."
        )

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        if not (self.source and outcomes[0].type == "turn_completed"):
            return None
        next_turn, unjudged = step.state.turns + 1, outcomes[0].data.get("calls", ())[len(self.decisions) :]
        steers = [
            Outcome("steered", {"id": f"replay:{next_turn}:{index}", "by": "outlast"}, {"input": said})
            for turn in self.source.turns[next_turn : next_turn + 1]
            for index, said in enumerate(turn.steers)
        ]
        return Recorded(data={"decisions": self.decisions + ["deny" for _ in unjudged]}, events=steers)

    def _recorded_calls(self, step: Step) -> list[Call]:
        turns = self.source.turns if self.source else []
        return turns[step.state.turns].calls if step.state.turns < len(turns) else []


@dataclass
class _KeepIds(AbstractCapability[Any]):
    turn: int
    recorded: list[Call]

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        for position, made in enumerate(response.tool_calls):
            same = [call for call in self.recorded[position : position + 1] if _is(call, made.tool_name, made.args)]
            made.tool_call_id = same[0].record.id if same else f"eval_{self.turn}_{position}"
        return response


@dataclass
class _SkipOutputFunctions(AbstractCapability[Any]):
    """One may act, as a tool does. Its result is the recorded one if it is called as it was then."""

    source: Recording

    async def wrap_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any) -> Any:
        if not output_context.has_function:
            return await handler(output)
        last, made = self.source.turns[-1] if self.source.turns else None, output_context.tool_call
        is_the_same = last and ([made.tool_name, as_arguments(made.args)] in last.sent if made else output == last.text)
        return self.source.result["output"] if is_the_same and "output" in self.source.result else STUB


def _is(call: Call, tool: str, arguments: object) -> bool:
    return (call.tool, call.arguments) == (tool, as_arguments(arguments))


def _same_call(step: Step, source: Recording) -> Call | None:
    round, position = step.transcript.round, step.position
    assert round
    made = round.calls[position]
    arguments = step.transcript.arguments_of(made)
    calls = [call for recorded in source.rounds[round.step : round.step + 1] for call in recorded]
    matches = [call for call in [*calls[position : position + 1], *calls] if _is(call, made.tool, arguments)]
    return next((call for call in matches if call.has_outcome), None)


def _replayed(step: Step, same: Call | None) -> list[Outcome] | None:
    round, position = step.transcript.round, step.position
    assert round
    if (made := round.calls[position]).tool == LOAD_SKILL:  # it is ours, and only reads the candidate's own skills
        return None
    if same and same.failure:
        return [Outcome("tool_failed", {"position": position, "code": same.failure["code"]}, {"failure": same.failure})]
    if same and same.child and not same.record.decision:
        return None
    parts = same.parts if same else [error_part(made.id, made.tool, "failed", STUB, round.at)]
    parts = [part | {"tool_call_id": made.id} if "tool_call_id" in part else part for part in parts]
    step.pending.labels.update(same.labels if same else ())
    payload = {"effects": {}, **((same and same.result) or {}), "parts": parts}
    data = {"replay": "replayed", "replayed_tokens": same.tokens} if same else {"replay": "stubbed"}
    return [Outcome("tool_completed", result_data(step, made, parts) | data, payload)]
