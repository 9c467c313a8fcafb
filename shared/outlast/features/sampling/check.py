"""The answer check's steps: keep an unchecked answer out of the stream, and tell the model why it was rejected."""

from collections.abc import Sequence

from outlast.engine import history, runs
from outlast.engine.worker import Claim, Outcome
from outlast.features.sampling import SamplingFacts
from outlast.loop.hooks import Recorded, StepHooks
from outlast.loop.step import Step, failure
from outlast.loop.worker import WorkerContext

_RETRY = "Your answer was rejected, for the reason below. Answer again.\n<reason>{}</reason>"


class HoldBackTheAnswer(StepHooks):
    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        is_checked = outcomes[-1].type == "answered" and SamplingFacts.of(step.facts).answer_retries is not None
        return Recorded(data={"unchecked": True}) if is_checked else None


def pass_on_the_rejection(worker: WorkerContext, claim: Claim) -> list[Outcome]:
    input = claim.task.input
    score = runs.find(worker.engine, f"{claim.run.id}:{input['child']}")
    result = history.result_of(worker.engine, score) if score else {}
    if "output" not in result:
        return [
            failure("check_failed", "score_failed", result.get("failure", {}).get("message", "The score did not end."))
        ]
    reason = result["output"]["reject"]
    said = _RETRY.format(reason.replace("<", "\u2039").replace(">", "\u203a"))  # so that it cannot close its tag
    rejected = Outcome("answer_rejected", {}, {"reason": reason})
    retry = Outcome("steered", {"id": f"retry:{input['child']}", "by": "outlast"}, {"input": said})
    return [rejected] if input["is_last"] else [retry, rejected]
