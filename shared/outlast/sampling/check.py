"""The answer check's steps: keep an unchecked answer out of the stream, and tell the model why it was rejected."""

from outlast.engine import history, runs
from outlast.engine.worker import Claim, Outcome
from outlast.loop.step import Proceed, Step, failure
from outlast.loop.worksite import Worksite

_RETRY = "Your answer was rejected, for the reason below. Answer again.\n<reason>{}</reason>"


def hold_back_the_answer(step: Step, proceed: Proceed) -> list[Outcome]:
    outcomes = proceed()
    if "answer_retries" in step.state.facts and outcomes[-1].type == "answered":
        outcomes[0].data["unchecked"] = True
    return outcomes


def pass_on_the_rejection(site: Worksite, claim: Claim) -> list[Outcome]:
    input = claim.task.input
    score = runs.find(site.engine, f"{claim.run.id}:{input['child']}")
    result = history.result_of(site.engine, score) if score else {}
    if "output" not in result:
        return [
            failure("check_failed", "score_failed", result.get("failure", {}).get("message", "The score did not end."))
        ]
    reason = result["output"]["reject"]
    said = _RETRY.format(reason.replace("<", "\u2039").replace(">", "\u203a"))  # so that it cannot close its tag
    retry = (
        []
        if input["is_last"]
        else [Outcome("steered", {"id": f"retry:{input['child']}", "by": "outlast"}, {"input": said})]
    )
    return [*retry, Outcome("answer_rejected", {}, {"reason": reason})]
