"""Whether a kind's sampling policy lets a run draw, or check its answers. It comes before any model call."""

import re
from collections.abc import Sequence
from typing import NoReturn

from outlast.api.admission import manifest
from outlast.api.bodies import AnswerCheck, Scorer
from outlast.api.job_bodies import StartSample
from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine.runs import NewRun
from outlast.engine.workflow import Json
from outlast.kinds.policies import SamplingPolicy
from outlast.loop.limits import Limits
from outlast.loop.mandate import KIND_PATTERN
from outlast.loop.manifest import Kind


def admit_sample(wanted: StartSample, tenant: str | None) -> tuple[Kind, SamplingPolicy, int]:
    """With how many draws may run at once."""
    kind, policy = _policy_of(wanted.kind, tenant)
    concurrency = wanted.concurrency or (1 if wanted.strategy == "rejection" else policy.max_concurrent_draws)
    for code, holds in {
        "strategy_not_allowed": wanted.strategy not in policy.strategies,
        "no_draws": not wanted.draws,
        "too_many_draws": wanted.draws > policy.max_draws,
        "too_many_concurrent_draws": concurrency > policy.max_concurrent_draws,
    }.items():
        if holds:
            _refuse(code)
    if wanted.scorer:
        _admit_scorer(policy, wanted.scorer)
    return kind, policy, concurrency


def admit_answer_check(check: AnswerCheck, own_kind: str) -> None:
    _, policy = _policy_of(check.kind or own_kind, request.key.tenant)  # a tenant that is only declared does not count
    if check.retries > policy.max_answer_retries:
        _refuse("too_many_answer_retries")
    _admit_scorer(policy, check.scorer)


def refuse_unknown_scorer(scorer: Scorer) -> None:
    deployed = manifest()
    if scorer.id not in deployed.scorers:
        _refuse("unknown_scorer")
    if scorer.model not in (None, *deployed.routes):
        _refuse("unknown_model")


def batch_of(draw: NewRun, kind: Kind, effects: Sequence[str], settings: Json) -> NewRun:
    """The job that runs `draw` several times."""
    data = draw.data
    task = {name: value for name, value in draw.payload.items() if name not in ("salt", "workspace", "memory_scope")}
    each = {
        "task": task,
        "limits": data["limits"],
        "labels": data.get("labels", []),
        "facts": data.get("facts", {}) | {"effects": effects},
    }
    started = {name: data[name] for name in ("by", "tenant_declared")} | {
        "limits": Limits().stored(),
        "facts": {"job": "sample", "mesh": kind.mesh},
    }
    return NewRun(
        draw.workflow, draw.kind, draw.tenant, started, {"strategy": None, **settings, "draw": each}, purpose="sample"
    )


def _policy_of(name: str, tenant: str | None) -> tuple[Kind, SamplingPolicy]:
    if not re.fullmatch(KIND_PATTERN, name):
        _refuse("invalid_kind")
    if not (kind := manifest().kinds.get(name)):
        _refuse("unknown_kind")
    if not kind.is_for(tenant):
        _refuse("other_tenant")
    return kind, SamplingPolicy.read(request.engine.database, name)[0]


def _admit_scorer(policy: SamplingPolicy, scorer: Scorer) -> None:
    if code := policy.refusal_of(scorer.id, manifest().scorers.get(scorer.id, False), scorer.model):
        _refuse(code)
    refuse_unknown_scorer(scorer)


def _refuse(code: str) -> NoReturn:
    raise Problem(422, code, f"sampling refused ({code})")
