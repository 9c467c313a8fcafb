"""The evaluate job: rerun a source under each candidate, score the ends, and report where they part ways."""

import hashlib
import json

from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs.planning import WIDEST_WAVE, Job, ended
from outlast.features.kinds import OverlayTask
from outlast.features.kinds.overlay import Overlay
from outlast.features.refine import RefineFacts, RefineTask, diffs, evidence
from outlast.features.refine.recording import Recording, load
from outlast.features.sampling import SamplingFacts
from outlast.features.sampling.draws import verdict_of
from outlast.harness import definition_of
from outlast.loop.limits import Limits
from outlast.loop.profile import limits_of
from outlast.loop.stored import LoopFacts


def digest_of(candidate: Json) -> str:
    """An overlay alone keeps its own."""
    if candidate.keys() == {"overlay"}:
        return Overlay.read(candidate["overlay"]).digest
    return hashlib.sha256(json.dumps(candidate, sort_keys=True).encode()).hexdigest()


def start_again(job: Job, letter: str, source: Recording, candidate: Json, facts: Json, task: Json) -> str:
    """A candidate with no overlay has the one that was active when the job began."""
    overlay = Overlay.read(candidate["overlay"] if "overlay" in candidate else job.task["base"])
    if route := candidate.get("models", {}).get(source.run.kind) or candidate.get("model"):
        facts = facts | LoopFacts(route=route)
    definition = definition_of(job.worker.harness, source.run.kind)
    facts, limits = source.start_again(overlay, limits_of(definition.profile) if definition else source.limits, facts)
    job.shared = source.task_again
    return job.start(letter, facts, limits, OverlayTask(overlay=overlay.parts) | task, source.labels)


def start_evaluation(job: Job, source: Recording, candidate: Json) -> str:
    task = RefineTask(replay=source.run.id, models=candidate.get("models", {}), max_turns=job.task.get("max_turns"))
    return start_again(job, "e", source, candidate, RefineFacts(replay=True), task)


def report_on(job: Job, source: Recording, evaluation: Recording) -> Json:
    counts = diffs.replay_counts(job.engine, evaluation)
    return {
        "stop": evaluation.stop,
        "output": evaluation.result.get("output"),
        "error": evaluation.result.get("failure", {}).get("message"),
        "turn_cap_reached": evaluation.stop == "turn_cap_reached",
        "replayed": counts["replayed"],
        "stubbed": counts["stubbed"],
        **diffs.diff(job.engine, source, evaluation),
    }


def plan_evaluation(job: Job) -> Outcome:
    task, progress = job.task, job.progress
    source = load(job.engine, task["source"])
    names, scores = progress.setdefault("evaluations", []), progress.setdefault("scores", {})
    names += [start_evaluation(job, source, each) for each in task["candidates"][len(names) :][:WIDEST_WAVE]]
    if wave := job.wave():
        return wave
    if task.get("scorer"):
        ends = {"recorded": source.run} | {name: job.child(name) for name in names}
        due = [side for side, run in ends.items() if side not in scores and run.status in ("completed", "stopped")]
        for side in due[: 1 if due[:1] == ["recorded"] else WIDEST_WAVE]:
            first_segment = {"answer": source.result_at} if side == "recorded" and source.stop == "completed" else {}
            facts = SamplingFacts(score={"of": ends[side].id, **first_segment})
            scores[side] = job.start("c", facts, Limits(max_request_bytes=0))
    return job.wave() or ended(_report(job, source))


def _report(job: Job, source: Recording) -> Json:
    task, names = job.task, job.progress["evaluations"]
    recordings = [load(job.engine, f"{job.run.id}:{name}") for name in names]
    evaluations = [
        report_on(job, source, recording) | {"digest": digest_of(candidate)} | job.spent(name) | _verdicts(job, name)
        for name, candidate, recording in zip(names, task["candidates"], recordings, strict=True)
    ]
    if task.get("seed") is None:
        between = diffs.diff(job.engine, *recordings) if len(recordings) == 2 else None
        return {"source": source.run.id, "evaluations": evaluations, "diff": between}
    ids = [evidence.pool_id(task["seed"], source.run.id, each["digest"]) for each in evaluations]
    models = [*job.worker.harness.models, *(name for each in (source, *recordings) for name in each.model_names)]
    redactor = evidence.Redactor(models, (each["digest"] for each in evaluations), "[redacted]")
    by_id = sorted(zip(ids, evaluations, strict=True), key=lambda pair: pair[0])
    pool = {id: evidence.anonymous(each, redactor) for id, each in by_id}
    return {"pool": pool, "text": evidence.pool_text(pool), "key": {id: each["digest"] for id, each in by_id}}


def _verdicts(job: Job, name: str) -> Json:
    scores = {side: job.progress["scores"].get(key) for side, key in (("recorded", "recorded"), ("candidate", name))}
    found: Json = {"recorded_verdict": None, "candidate_verdict": None, "scorer_error": None, "scorer_usage": None}
    for side, score in scores.items():
        verdict, trouble = verdict_of(job, score) if score else (None, None)
        if trouble and verdict:
            found["scorer_error"] = found["scorer_error"] or {"side": side, "message": verdict["reject"]}
        else:
            found[f"{side}_verdict"] = verdict
    return found | ({"scorer_usage": job.spent(*filter(None, scores.values()))} if any(scores.values()) else {})
