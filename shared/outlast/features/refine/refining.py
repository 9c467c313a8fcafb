"""The refine job. For each source, rounds of: propose, try, compose, try. Then choose, and go on from that choice."""

import json
import re
from collections.abc import Callable

from pydantic import ValidationError

from outlast.bridge.members import prompt_of
from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.jobs.planning import Job, ended, failed
from outlast.features.kinds.overlay import Overlay, Refused
from outlast.features.kinds.policies import RefinePolicy
from outlast.features.refine import RefineFacts, RefineTask, adoption, evidence
from outlast.features.refine.evaluating import report_on, start_again, start_evaluation
from outlast.features.refine.recording import load
from outlast.features.skills import SkillOptions
from outlast.harness import definition_of, manifest_of
from outlast.loop.feature import task_for
from outlast.loop.limits import Limits
from outlast.loop.stored import HELPER, LoopFacts, LoopTask
from outlast.text import by_field, unfenced

STAGE_LIMITS = Limits(max_steps=64)
_FATAL = ("unknown_model", "agent_error", "unknown_kind")


class _Ends(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def plan_refinement(job: Job) -> Outcome:
    if not definition_of(job.worker.harness, job.run.kind):
        return failed("unknown_kind", f"The deployed harness has no agent named {job.run.kind!r}.")
    if not job.progress:
        job.progress |= {"base": job.task["base"], "source": 0, "round": 0, "phase": 0, "stages": [], "selections": []}
    progress = job.progress
    try:
        while progress["source"] < len(job.task["sources"]):
            phases = _Round(job).phases
            if not phases[progress["phase"]]():
                _check_the_budget(job)
                return job.next_wave()
            progress["phase"] = (progress["phase"] + 1) % len(phases)
    except _Ends as end:
        return end.outcome
    return adoption.conclude(job, lambda status: _report(job, status))


def _report(job: Job, status: str) -> Json:
    progress = job.progress
    stages = [
        {k: v for k, v in stage.items() if k not in ("child", "evaluation", "probe", "overlay")}
        for stage in progress["stages"]
    ]
    chosen = None if status == "budget_exceeded" else progress["base"]
    return {"status": status, "chosen": chosen, "stages": stages, "selections": progress["selections"], **job.spent()}


def _out_of_budget(job: Job) -> _Ends:
    return _Ends(ended(_report(job, "budget_exceeded"), "budget_exceeded", "stopped"))


def _check_the_budget(job: Job) -> None:
    limits, cost = Limits.model_validate(job.started["limits"]), job.spent()["cost_usd_micros"] or 0
    budgets = ((job.tokens, limits.budget_tokens), (cost, limits.budget_usd_micros))
    if any(cap is not None and spent >= cap for spent, cap in budgets):
        raise _out_of_budget(job)


class _Round:
    """Each phase either adds children to the next wave and returns False, or is done."""

    def __init__(self, job: Job) -> None:
        self.job, self.progress, self.task = job, job.progress, job.task
        self.source = load(job.engine, self.task["sources"][self.progress["source"]])
        self.base = Overlay.read(self.progress["base"])
        self.policy = RefinePolicy.read(self.task["policy"])
        self.is_parallel = self.task["mode"] == "parallel"
        self.where = {"source": self.source.run.id, "round": self.progress["round"]}
        self.phases: list[Callable[[], bool]] = [
            lambda: self._propose("INV", "DOM"),
            self._evaluate,
            self._probe,
            lambda: self._propose("compose"),
            self._evaluate,
            self._probe,
            self._choose,
        ]

    @property
    def stages(self) -> list[Json]:
        return [stage for stage in self.progress["stages"] if self.where.items() <= stage.items()]

    def _propose(self, *roles: str) -> bool:
        if not any(stage["role"] in roles for stage in self.stages):
            width = self.task["k"] if self.is_parallel else 1
            self.progress["stages"] += [
                {**self.where, "role": role, "index": n, "attempts": 0} for role in roles for n in range(width)
            ]
        for stage in self.stages:
            if "status" not in stage and "child" in stage:
                self._take_the_reply(stage)
        if due := [stage for stage in self.stages if "status" not in stage]:
            labels = self._share_the_evidence([stage for stage in self.stages if stage["role"] not in roles])
            for stage in due:
                stage["attempts"] += 1
                stage["child"] = self._start_stage(stage["role"], self._setting(stage), labels)
        return not due

    def _start_stage(self, role: str, setting: str | None, labels: list[str]) -> str:
        facts = RefineFacts(stage=role) | LoopFacts(route=self.job.worker.harness.refine.route_of(role))
        return self.job.start("g", facts, STAGE_LIMITS, RefineTask(setting=setting), labels)

    def _setting(self, stage: Json) -> str:
        harness, kind = self.job.worker.harness, self.job.run.kind
        profile, definition = manifest_of(harness).kinds[kind], definition_of(harness, kind)
        assert definition
        bounds = {
            name: getattr(profile.limits, name) for name in ("max_steps", "max_total_tokens", "max_output_tokens")
        }
        ceilings = bounds | self.policy.ceilings.model_dump(exclude_none=True)
        setting = {
            "prompt": prompt_of(definition.agent),
            "tools": profile.tools,
            "skills": [skill.model_dump() for skill in definition.options(SkillOptions).skills],
            "bounds": bounds,
            "ceilings": ceilings,
        }
        # Its number keeps the stages of one role from being the same request.
        who = f"You are proposer {stage['index'] + 1} (seed {self.task['seed']})."
        text = f"{who} The agent's profile:\n{json.dumps(setting)}"
        return text + (f"\n\nYour last reply was refused: {json.dumps(stage['error'])}" if "error" in stage else "")

    def _take_the_reply(self, stage: Json) -> None:
        try:
            overlay = Overlay.model_validate_json(unfenced(self._reply_of(stage["child"])))
            deployed = manifest_of(self.job.worker.harness)
            overlay.check(deployed.kinds[self.job.run.kind], deployed.routes, self.policy.ceilings)
        except (ValidationError, Refused) as error:
            stage["error"] = (by_field(error.errors()) if isinstance(error, ValidationError) else str(error))[:1000]
            stage |= {"status": "fell_back"} if stage["attempts"] >= self.policy.proposal_attempts else {}
            return
        stage.pop("error", None)
        changed = overlay.changes_from(self.base)
        stage |= (
            {"status": "proposed", "overlay": overlay.parts, "digest": overlay.digest}
            if changed
            else {"status": "kept_base"}
        )

    def _reply_of(self, name: str) -> str:
        child = self.job.child(name)
        if child.stop == "budget_exceeded":
            raise _out_of_budget(self.job)
        event, result = history.event_at(self.job.engine, child.id, child.result) if child.result else (None, {})
        if child.status == "completed":
            return str(result["output"])
        cause = result.get(
            "failure", {"code": child.stop, "message": f"the attempt stopped as {child.stop or child.status}"}
        )
        if cause["code"] in _FATAL or (event and event.data.get("status") in (401, 403, 404)):
            raise _Ends(failed(cause["code"], cause["message"]))
        raise Refused(cause["message"])

    def _evaluate(self) -> bool:
        due = [stage for stage in self.stages if stage["status"] == "proposed" and "evaluation" not in stage]
        for stage in due:
            stage["evaluation"] = start_evaluation(self.job, self.source, {"overlay": stage["overlay"]})
        return not due

    def _probe(self) -> bool:
        tried = [stage for stage in self.stages if "evaluation" in stage]
        for stage in tried:
            last = self.job.child(stage.get("probe") or stage["evaluation"])
            if last.stop == "budget_exceeded" and not self.source.has_a_budget:
                raise _out_of_budget(self.job)
            stage["stop"] = last.stop or last.status
        new = [stage for stage in tried if "stubbed" not in stage]
        for stage in new:
            stage["stubbed"] = self._entry(stage).evaluation["stubbed"]
        for stage in (due := [stage for stage in new if stage["stubbed"]]):
            facts = JobFacts(probe=True, effects=self.policy.probe_effects)
            stage["probe"] = start_again(self.job, "p", self.source, {"overlay": stage["overlay"]}, facts, {})
            stage["probed"] = True
        return not due

    def _id(self, stage: Json) -> str:
        return evidence.pool_id(self.task["seed"], self.source.run.id, stage["digest"])

    def _entry(self, stage: Json) -> evidence.Entry:
        names = filter(None, (stage["evaluation"], stage.get("probe")))
        rollouts = [load(self.job.engine, f"{self.job.run.id}:{name}") for name in names]
        overlay = Overlay.read(stage["overlay"])
        return evidence.Entry(self._id(stage), overlay, report_on(self.job, self.source, rollouts[0]), rollouts)

    def _pool(self, stages: list[Json]) -> dict[str, Json]:
        """Of stages that proposed the same, the first."""
        return {self._id(stage): stage for stage in reversed(stages) if stage["status"] == "proposed"}

    def _share_the_evidence(self, stages: list[Json]) -> list[str]:
        entries = [self._entry(stage) for stage in self._pool(stages).values()]
        mission = "Do the work that your instructions describe. Begin with task.md and rollouts/source.md."
        files = evidence.bundle(mission, self.source, self.base, entries, self.job.worker.harness.models)
        self.job.shared = (
            task_for(HELPER, self.source.task) | LoopTask(input=files["MISSION.md"]) | RefineTask(files=files)
        )
        labels: list[str] = json.loads(files["flow_labels.json"])
        return labels

    def _choose(self) -> bool:
        progress, composed = self.progress, [stage for stage in self.stages if stage["role"] == "compose"]
        if self.is_parallel:
            # A composer that kept the base has judged the proposals; one that fell back has not.
            undecided = all(stage["status"] == "fell_back" for stage in composed)
            pool = self._pool(self.stages if undecided else composed)
            if pool and self.job.worker.harness.refine.selector and "selector" not in progress:
                progress["selector"] = self._start_stage("select", None, self._share_the_evidence([*pool.values()]))
                return False
            id, by = self._selected(pool, progress.pop("selector", None))
            progress["selections"].append(
                {"source": self.where["source"], "pool": sorted(pool), "selected": id, "by": by}
            )
            chosen = pool.get(id or "", {})
        else:
            [chosen] = composed
        progress["base"] = chosen.get("overlay", progress["base"])
        progress["round"] = 0 if self.is_parallel else (progress["round"] + 1) % self.task["k"]
        if progress["round"] == 0:
            progress["source"] += 1
        return True

    def _selected(self, pool: dict[str, Json], selector: str | None) -> tuple[str | None, str]:
        if selector and self.job.child(selector).stop == "budget_exceeded":
            raise _out_of_budget(self.job)
        reply = str(self.job.result_of(selector).get("output", "")) if selector else ""
        if len(named := {*re.findall(r"c-[0-9a-f]+", reply)} & pool.keys()) == 1:
            return named.pop(), "selector"
        return min(
            pool, key=lambda id: (pool[id]["stop"] != "completed", pool[id]["stubbed"], id), default=None
        ), "fallback"
