"""The sample job: waves of draws, each followed by a wave of their scores."""

from collections.abc import Iterable

from outlast.bridge.messages import json_size
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.jobs.planning import Job, ended, failed
from outlast.features.sampling import SamplingFacts
from outlast.features.sampling.scoring import MAX_REASON_BYTES
from outlast.loop.limits import Limits, shares
from outlast.loop.stored import LoopTask
from outlast.text import first_bytes

MAX_LISTED_OUTPUT_BYTES = 16 * 1024  # so that the report on 256 draws fits a reply
_INFRASTRUCTURE = ("worker_lost", "model_unavailable", "model_recovery_exhausted")


def select(draws: Iterable[Json]) -> Json | None:
    """The highest score, and of equals the lowest draw. Never a reject."""
    scored = [draw for draw in draws if "score" in (draw.get("verdict") or ())]
    return max(scored, key=lambda draw: (draw["verdict"]["score"], -draw["draw"]), default=None)


def verdict_of(job: Job, score: str) -> tuple[Json, str | None]:
    """A score that gave no verdict rejects. It is also a reason to stop."""
    child, result = job.child(score), job.result_of(score)
    if "output" in result:
        return result["output"], None
    reason = result.get("failure", {}).get("message") or f"The score stopped as {child.stop or child.status}."
    trouble = "budget_exceeded" if child.stop in ("budget_exceeded", "tokens_exhausted") else "score_failed"
    return {"reject": first_bytes(reason, MAX_REASON_BYTES)}, trouble


def plan_sample(job: Job) -> Outcome:
    task, progress = job.task, job.progress
    draws: list[Json] = progress.setdefault("draws", [])
    share = _share_of_each_judge(job, sum("stop" not in draw for draw in draws))
    for draw in draws:
        if "stop" not in draw:
            if code := _take_the_draw(job, draw, share):
                return failed(code, f"Draw {draw['draw']} failed.")
        elif "score" in draw and "verdict" not in draw:
            draw["verdict"], trouble = verdict_of(job, draw["score"])
            progress["stopped"] = progress.get("stopped") or trouble
    if scores := job.wave():
        return scores
    best, threshold = select(draws), task.get("threshold")
    if threshold is not None and best and best["verdict"]["score"] >= threshold:
        return _report(job, best, "accepted")
    if not progress.get("stopped"):
        _start_draws(job, draws)
    return job.wave() or _report(job, best if threshold is None else None, progress.get("stopped") or "completed")


def _share_of_each_judge(job: Job, judges: int) -> int | None:
    cap = job.task["strategy"] and job.task["draw"]["limits"]["max_total_tokens"]
    return max(1, (cap - job.tokens) // judges) if cap and judges else None


def _take_the_draw(job: Job, draw: Json, share: int | None) -> str | None:
    """Start its score, if it is to have one. Returns a failure's code if that fails the job."""
    child = job.child(name := f"s{draw['draw']}")
    draw["stop"] = child.stop or child.status
    if child.stop == "budget_exceeded" and job.task["strategy"]:
        job.progress["stopped"] = job.progress.get("stopped") or "budget_exceeded"
    if not job.task.get("scorer"):
        code = job.result_of(name).get("failure", {}).get("code", "worker_lost") if child.status == "failed" else None
        return code if code in _INFRASTRUCTURE else None
    if draw["stop"] in ("failed", "cancelled", "budget_exceeded", "tokens_exhausted"):
        draw["verdict"] = {"reject": f"The draw stopped as {draw['stop']}."}
    else:
        limits = Limits(max_request_bytes=0, max_total_tokens=share)
        draw["score"] = job.start("c", SamplingFacts(score={"of": child.id}), limits)
    return None


def _start_draws(job: Job, draws: list[Json]) -> None:
    task, each = job.task, job.task["draw"]
    limits = Limits.model_validate(each["limits"])
    count = min(task["concurrency"], task["draws"] - len(draws))
    caps: list[int | None] = [limits.max_total_tokens] * count
    if count and task["strategy"] and limits.max_total_tokens:  # they share it
        if (left := limits.max_total_tokens - job.tokens) <= 0:
            job.progress["stopped"] = "budget_exceeded"
            return
        caps = [*shares(left, min(count, left))]
    job.shared = each["task"]
    for cap in caps:
        draws.append({"draw": len(draws) + 1})
        facts = each["facts"] | JobFacts(draw=len(draws))
        job.start(
            "s", facts, limits.model_copy(update={"max_total_tokens": cap}), LoopTask(draw=len(draws)), each["labels"]
        )


def _report(job: Job, selected: Json | None, stopped: str) -> Outcome:
    def shown(draw: Json, *, whole: bool = False) -> Json:
        name = f"s{draw['draw']}"
        output = job.result_of(name).get("output")
        return {
            "draw": draw["draw"],
            "run_id": f"{job.run.id}:{name}",
            "stop": draw["stop"],
            "verdict": draw.get("verdict"),
            "output": output if whole or json_size(output) <= MAX_LISTED_OUTPUT_BYTES else None,
            **job.spent(name, *filter(None, [draw.get("score")])),
        }

    draws = job.progress["draws"]
    outcome = "selected" if selected else "no_accepted_draw" if job.task.get("scorer") else "unscored"
    report = {"outcome": outcome, "selected": selected and shown(selected, whole=True), "stopped": stopped}
    return ended(report | {"attempts": len(draws), "draws": [shown(draw) for draw in draws], **job.spent()})
