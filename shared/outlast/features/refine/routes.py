"""Start the runs that evaluate, probe and refine, and check an operator's decision on an adoption."""

import json
from dataclasses import replace

from pydantic import ValidationError

from outlast import wire
from outlast.api.admission import kind_named, manifest
from outlast.api.bodies import Signal
from outlast.api.hooks import ApiHooks
from outlast.api.problems import Problem, Reply, invalid
from outlast.api.resolver import app, request
from outlast.api.starting import IdempotencyKey, first_event, start_once
from outlast.engine import history, waits
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun
from outlast.features.jobs import ADOPTION, JobFacts
from outlast.features.jobs.routes import new_job
from outlast.features.kinds import OverlayTask, versions
from outlast.features.kinds.overlay import Overlay, OverlayBounds, Refused
from outlast.features.kinds.policies import RefinePolicy
from outlast.features.refine import RefineFacts, recording
from outlast.features.refine.bodies import Candidate, StartEvaluation, StartProbe, StartRefinement
from outlast.features.sampling.routes import refuse_unknown_scorer
from outlast.loop.hooks import Prepared
from outlast.loop.limits import Limits
from outlast.loop.manifest import Kind
from outlast.loop.names import DEFAULT_MODEL
from outlast.loop.state import LOOP
from outlast.loop.stored import LoopFacts, facts_in


@app.endpoint("POST /v1/evaluations", "operator", wire.Run, status=201)
def start_evaluation(wanted: StartEvaluation, idempotency_key: IdempotencyKey = None) -> Reply:
    """Rerun a recorded run under each candidate, with no tool running"""
    run = _source(wanted.run_id)

    def plan() -> NewRun:
        source = recording.load(request.engine, run.id)
        for candidate in wanted.candidates:
            _check_candidate(candidate, source, wanted)
        if wanted.scorer:
            refuse_unknown_scorer(wanted.scorer)
        task = wanted.model_dump(mode="json", exclude={"run_id", "ceilings"}, exclude_none=True)
        distinct = {json.dumps(each, sort_keys=True) for each in task["candidates"]}
        if wanted.seed is not None and len(distinct) < len(wanted.candidates):
            raise Problem(422, "identical_candidates", "Two of the pool's candidates are the same.")
        task |= {"source": run.id, "base": versions.active(request.engine, run.kind).overlay.parts}
        return replace(new_job("evaluate", run.kind, run.tenant, task, Limits()), evidence=[run.id])

    return start_once(plan, run.tenant, idempotency_key, wanted)


@app.endpoint("POST /v1/probes", "operator", wire.Run, status=201)
def start_probe(wanted: StartProbe, idempotency_key: IdempotencyKey = None) -> Reply:
    """Run a recorded run's task anew under an overlay, with only the tools whose effects are allowed"""
    run = _source(wanted.run_id)

    def plan() -> NewRun:
        kind = kind_named(run.kind)
        versions.check(request.engine, manifest(), run.kind, wanted.overlay)
        allowed = RefinePolicy.of_kind(request.engine.database, run.kind)[0].probe_effects
        if wider := {*(wanted.effects or ())} - {*allowed}:
            raise Problem(422, "widens_policy", f"The refine policy's `probe_effects` leave out `{min(wider)}`.")
        source = recording.load(request.engine, run.id)
        confined = JobFacts(probe=run.id, effects=allowed if wanted.effects is None else wanted.effects)
        facts, limits = source.start_again(wanted.overlay, kind.limits, confined)
        data = first_event(run.tenant, limits, facts, source.labels)
        task = source.task_again | OverlayTask(overlay=wanted.overlay.parts)
        return NewRun(LOOP, run.kind, run.tenant, data, task, purpose="probe", evidence=[run.id])

    return start_once(plan, run.tenant, idempotency_key, wanted)


@app.endpoint("POST /v1/refinements", "operator", wire.Run, status=201, all_tenants=True)
def start_refinement(wanted: StartRefinement, idempotency_key: IdempotencyKey = None) -> Reply:
    """Propose, try and choose an overlay for a kind, from some of its recorded runs"""
    sources = [_source(run_id) for run_id in wanted.sources]

    def plan() -> NewRun:
        kind, engine = kind_named(wanted.kind), request.engine
        policy, active = RefinePolicy.of_kind(engine.database, wanted.kind)[0], versions.active(engine, wanted.kind)
        for run in sources:
            if (run.kind, run.tenant) != (wanted.kind, sources[0].tenant):
                raise Problem(
                    422, "source_of_another_kind", f"The source {run.id} is of another kind, or another tenant."
                )
            state = run.state or {}
            bounds = Limits.model_validate(state["limits"]).model_dump(include={*OverlayBounds.model_fields})
            try:
                policy.ceilings.check(bounds, LoopFacts.of(facts_in(state)).route, kind.limits, kind.route)
            except Refused as error:
                raise Problem(422, "source_above_ceilings", f"In the source {run.id}, {error}.") from None
        task = wanted.model_dump() | {
            "policy": policy.model_dump(mode="json"),
            "base": active.overlay.parts,
            "moves": active.moves,
        }
        limits = Limits(budget_tokens=wanted.budget_tokens, budget_usd_micros=wanted.budget_usd_micros)
        return replace(new_job("refine", wanted.kind, sources[0].tenant, task, limits), evidence=wanted.sources)

    return start_once(plan, sources[0].tenant, idempotency_key, wanted)


def _source(run_id: str) -> Run:
    try:
        recording.check_source(run := request.run(run_id))
    except recording.Unusable as error:
        raise Problem(422, error.code, str(error)) from None
    return run


def _check_candidate(candidate: Candidate, source: recording.Recording, wanted: StartEvaluation) -> None:
    routes = manifest().routes
    if unknown := {*filter(None, [candidate.model]), *(candidate.models or {}).values()} - {DEFAULT_MODEL, *routes}:
        raise Problem(422, "unknown_model", f"There is no model named {min(unknown)!r}.")
    as_it_ran = kind_named(source.run.kind).model_copy(update={"limits": source.limits, "route": source.route})
    if candidate.overlay:
        candidate.overlay.check(as_it_ran, routes, wanted.ceilings)


class RefineApi(ApiHooks):
    shown = {"adoption_requested": ["arguments"]}

    def fork(self, source: Run, kind: Kind) -> Prepared | None:
        return Prepared(narrowings=[{"read_only": True}]) if RefineFacts.of(facts_in(source.state)).replay else None

    def approval_type(self, run: Run) -> str | None:
        return ADOPTION if run.purpose == "refine" else None

    def answer(self, wait: waits.Wait, signal: Signal) -> None:
        if wait.type == ADOPTION and request.key.tenant:
            raise Problem(
                403, "tenant_key", "An overlay serves every tenant, so this needs a key that belongs to none."
            )
        if wait.type != ADOPTION or signal.decision not in ("approve", "edit") or wait.closed_as:
            return
        engine, job, deployed = request.engine, request.run(wait.run_id), manifest()
        asked = engine.codec.decode(job.id, wait.question)["arguments"]
        try:
            overlay = Overlay.model_validate(asked if signal.arguments is None else signal.arguments)
        except ValidationError as error:
            raise invalid(error.errors()) from None
        began_under = RefinePolicy.read(history.event_at(engine, job.id, 1)[1]["policy"])
        overlay.check(kind_named(job.kind), deployed.routes, began_under.ceilings)
        versions.check(engine, deployed, job.kind, overlay)
