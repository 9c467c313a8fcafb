"""A job's child: read the task that was planned for it, and keep it to the effects that it may have."""

from collections.abc import Sequence

from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.loop.hooks import JudgedCall, Recorded, Resolved, StepHooks
from outlast.loop.policy import Deny, Question, Verdict
from outlast.loop.step import Step
from outlast.loop.stored import DRAW, PROBE
from outlast.loop.tools import effect_of


class RunForAJob(StepHooks):
    def inherited_task(self, step: Step) -> Json | None:
        if not (planned_at := JobFacts.of(step.facts).planned_at):
            return None
        _, planned = history.event_at(step.engine, step.claim.run.parent or "", planned_at)
        return {**planned["shared"], **planned["tasks"][step.claim.run.id.rpartition(":")[2]]}

    def resolve(self, step: Step) -> Resolved | None:
        if (facts := JobFacts.of(step.facts)).effects is None:
            return None
        return Resolved(heirs=[DRAW, PROBE] if facts.draw and facts.probe else [DRAW] if facts.draw else [PROBE])

    def judge(self, step: Step, call: JudgedCall) -> Verdict | None:
        facts, ours = JobFacts.of(step.facts), step.built_in(call.name)
        if facts.effects is None or call.tool is None or (ours and ours.harmless):
            return None
        if (effect := effect_of(call.tool)) in facts.effects and not (facts.probe and ours and ours.outlives_run):
            return None
        what = "probe" if facts.probe else "draw"
        return Deny(f"{what}_effect_refused: a {what} cannot call `{call.name}` ({effect}).")

    def overrule(self, step: Step, call: JudgedCall, verdict: Verdict) -> Verdict | None:
        waits = isinstance(verdict, Question) or (call.tool and call.tool.kind == "external")
        return Deny("Not run: nobody answers a probe.") if waits and JobFacts.of(step.facts).probe else None

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        """A tool may also ask from inside its body. One of ours asks no person, but another feature."""
        last = outcomes[-1]
        asks = last.type in ("approval_requested", "result_requested") and last.payload
        if not (asks and JobFacts.of(step.facts).probe) or step.built_in(asks["tool"]):
            return None
        return Recorded(last=Outcome("call_unanswered", {"position": last.data["position"]}))
