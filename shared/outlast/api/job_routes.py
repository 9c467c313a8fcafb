"""Start the runs that sample, evaluate, probe and refine."""

import json

from outlast import wire
from outlast.api.admission import kind_named, manifest
from outlast.api.job_bodies import Candidate, StartEvaluation, StartProbe, StartRefinement, StartSample
from outlast.api.problems import Problem, Reply
from outlast.api.resolver import app, request
from outlast.api.sampling_admission import admit_sample, batch_of, refuse_unknown_scorer
from outlast.api.starting import IdempotencyKey, new_run, start_once
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun
from outlast.engine.workflow import Json
from outlast.kinds import versions
from outlast.kinds.overlay import OverlayBounds, Refused
from outlast.kinds.policies import RefinePolicy
from outlast.loop.limits import Limits
from outlast.loop.mandate import DEFAULT_MODEL
from outlast.loop.state import LOOP
from outlast.refine import recording


@app.endpoint("POST /v1/samples", "caller", wire.Run, status=201)
def start_sample(wanted: StartSample, idempotency_key: IdempotencyKey = None) -> Reply:
    """Draw several answers, and select one"""
    tenant = request.tenant(wanted.tenant)

    def plan() -> NewRun:
        kind, policy, concurrency = admit_sample(wanted, tenant)
        draw = new_run(wanted.kind, kind, tenant, None, {}, {"input": wanted.input})
        limits = Limits.model_validate(draw.data["limits"]).at_most({"max_total_tokens": wanted.max_total_tokens})
        draw.data["limits"] = limits.stored()
        settings = wanted.model_dump(include={"strategy", "draws", "scorer", "threshold"}, exclude_none=True)
        return batch_of(draw, kind, policy.draw_effects, settings | {"concurrency": concurrency})

    return start_once(plan, tenant, idempotency_key, wanted)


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
        return _job(
            "evaluate",
            [run],
            task | {"source": run.id, "base": versions.active(request.engine, run.kind).overlay.parts},
            {},
        )

    return start_once(plan, run.tenant, idempotency_key, wanted)


@app.endpoint("POST /v1/probes", "operator", wire.Run, status=201)
def start_probe(wanted: StartProbe, idempotency_key: IdempotencyKey = None) -> Reply:
    """Run a recorded run's task anew under an overlay, with only the tools whose effects are allowed"""
    run = _source(wanted.run_id)

    def plan() -> NewRun:
        kind = kind_named(run.kind)
        versions.check(request.engine, manifest(), run.kind, wanted.overlay)
        allowed = RefinePolicy.read(request.engine.database, run.kind)[0].probe_effects
        if wider := {*(wanted.effects or ())} - {*allowed}:
            raise Problem(422, "widens_policy", f"The refine policy's `probe_effects` leave out `{min(wider)}`.")
        source = recording.load(request.engine, run.id)
        confined = {"probe": run.id, "effects": allowed if wanted.effects is None else wanted.effects}
        facts, limits = source.start_again(wanted.overlay, kind.limits, confined)
        task = source.task_again | {"overlay": wanted.overlay.parts}
        data = _started(run.tenant, limits.stored(), facts)
        return NewRun(
            LOOP,
            run.kind,
            run.tenant,
            data | {"labels": sorted(source.labels)},
            task,
            purpose="probe",
            evidence=[run.id],
        )

    return start_once(plan, run.tenant, idempotency_key, wanted)


@app.endpoint("POST /v1/refinements", "operator", wire.Run, status=201, all_tenants=True)
def start_refinement(wanted: StartRefinement, idempotency_key: IdempotencyKey = None) -> Reply:
    """Propose, try and choose an overlay for a kind, from some of its recorded runs"""
    sources = [_source(run_id) for run_id in wanted.sources]

    def plan() -> NewRun:
        kind, engine = kind_named(wanted.kind), request.engine
        policy, active = RefinePolicy.read(engine.database, wanted.kind)[0], versions.active(engine, wanted.kind)
        for run in sources:
            if (run.kind, run.tenant) != (wanted.kind, sources[0].tenant):
                raise Problem(
                    422, "source_of_another_kind", f"The source {run.id} is of another kind, or another tenant."
                )
            state = run.state or {}
            bounds = Limits.model_validate(state["limits"]).model_dump(include={*OverlayBounds.model_fields})
            try:
                policy.ceilings.check(bounds, state.get("facts", {}).get("route"), kind.limits, kind.route)
            except Refused as error:
                raise Problem(422, "source_above_ceilings", f"In the source {run.id}, {error}.") from None
        task = wanted.model_dump() | {
            "policy": policy.model_dump(mode="json"),
            "base": active.overlay.parts,
            "moves": active.moves,
        }
        return _job(
            "refine",
            sources,
            task,
            wanted.model_dump(include={"budget_tokens", "budget_usd_micros"}, exclude_none=True),
        )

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


def _started(tenant: str | None, limits: Json, facts: Json) -> Json:
    return {"limits": limits, "by": request.key.id, "tenant_declared": tenant != request.key.tenant, "facts": facts}


def _job(type: str, sources: list[Run], task: Json, limits: Json) -> NewRun:
    kind, tenant = sources[0].kind, sources[0].tenant
    data = _started(tenant, Limits.model_validate(limits).stored(), {"job": type, "mesh": kind_named(kind).mesh})
    return NewRun(LOOP, kind, tenant, data, task, purpose=type, evidence=[run.id for run in sources])
