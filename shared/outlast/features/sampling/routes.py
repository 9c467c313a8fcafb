"""Start a sample, draws or a checked run, if the kind's sampling policy allows. That comes before any model call."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NoReturn, Self

from pydantic import BaseModel, Field, model_validator

from outlast import wire
from outlast.api.admission import manifest, places_for
from outlast.api.bodies import Body
from outlast.api.content import Input
from outlast.api.hooks import ApiHooks
from outlast.api.problems import Problem, Reply
from outlast.api.resolver import app, request
from outlast.api.starting import IdempotencyKey, new_run, start_once
from outlast.engine import history, runs
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.runs import NewRun
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.jobs.routes import new_job
from outlast.features.kinds.policies import SamplingPolicy
from outlast.features.sampling import SamplingFacts, SamplingTask, Scorer
from outlast.loop.feature import facts_for, task_for
from outlast.loop.limits import Count, Limits, Options, Positive
from outlast.loop.manifest import Kind
from outlast.loop.names import KIND_PATTERN, Plain
from outlast.loop.policy import EFFECTS
from outlast.loop.stored import DRAW, facts_in

DRAWS_AT_ONCE = 16


class _Published(Options):
    scorers: dict[str, bool]  # whether each is a judge


class AnswerCheck(Body):
    scorer: Scorer
    retries: Count = 0
    kind: str | None = Field(None, description="Whose sampling policy admits it. The run's own by default.")


class StartSample(Body):
    kind: str
    input: Input
    strategy: Literal["best_of_n", "rejection"]
    draws: Count = Field(description="N, or the most attempts.")
    concurrency: Positive | None = None
    scorer: Scorer | None = Field(None, description="Without one, every draw is returned and none is selected.")
    threshold: float | None = Field(None, description="With `rejection` only.")
    max_total_tokens: Positive | None = Field(None, description="For all the draws and their judges.")
    tenant: Plain | None = Field(None, description="Ignored when the key has a tenant.")

    @model_validator(mode="after")
    def _fits_its_strategy(self) -> Self:
        if (self.threshold is not None) != (self.strategy == "rejection" and self.scorer is not None):
            raise ValueError("`threshold` must come with `rejection` and a `scorer`, and with nothing else")
        return self


class _Start(BaseModel):
    answer_check: AnswerCheck | None = None
    draws: int | None = Field(None, ge=1, le=256, description="Run it this many times, and report on them all.")

    @model_validator(mode="after")
    def _draws_stand_alone(self: Any) -> Any:
        if self.draws and self.thread_id:
            raise ValueError("`draws` cannot go on a thread")
        return self

    @property
    def joins_its_thread(self) -> bool:
        return not self.draws


class SamplingApi(ApiHooks):
    fields = _Start
    shown = {"answer_rejected": ["reason"]}

    def start(self, body: _Start, kind: Kind, new: NewRun) -> NewRun:
        if check := body.answer_check:
            _admit_answer_check(check, new.kind)
            new.data["facts"] |= SamplingFacts(answer_retries=check.retries)
            new.payload |= SamplingTask(scorer=check.scorer.model_dump(exclude_none=True))
        return _batch_of(new, EFFECTS, {"draws": body.draws, "concurrency": DRAWS_AT_ONCE}) if body.draws else new

    def details(self, run: Run) -> Json:
        engine, rejected = request.engine, SamplingFacts.of(facts_in(run.state)).rejected
        scores = filter(None, (runs.find(engine, f"{run.id}:{name}") for name in rejected))
        return {"answer_rejections": [history.result_of(engine, score)["output"]["reject"] for score in scores]}

    def event(self, run: Run, event: StoredEvent) -> Json:
        if event.type != "answer_accepted":
            return {}
        return {"output": history.event_at(request.engine, run.id, event.data["answer"])[1]["output"]}


@app.endpoint("POST /v1/samples", "caller", wire.Run, status=201)
def start_sample(wanted: StartSample, idempotency_key: IdempotencyKey = None) -> Reply:
    """Draw several answers, and select one"""
    tenant = request.tenant(wanted.tenant)

    def plan() -> NewRun:
        kind, policy, concurrency = _admit_sample(wanted, tenant)
        draw = new_run(wanted.kind, kind, tenant, None, {}, {"input": wanted.input})
        limits = Limits.model_validate(draw.data["limits"]).at_most({"max_total_tokens": wanted.max_total_tokens})
        draw.data["limits"] = limits.stored()
        settings = wanted.model_dump(include={"strategy", "draws", "scorer", "threshold"}, exclude_none=True)
        return _batch_of(draw, policy.draw_effects, settings | {"concurrency": concurrency})

    return start_once(plan, tenant, idempotency_key, wanted)


def _admit_sample(wanted: StartSample, tenant: str | None) -> tuple[Kind, SamplingPolicy, int]:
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


def _admit_answer_check(check: AnswerCheck, own_kind: str) -> None:
    _, policy = _policy_of(check.kind or own_kind, request.key.tenant)  # a tenant that is only declared does not count
    if check.retries > policy.max_answer_retries:
        _refuse("too_many_answer_retries")
    _admit_scorer(policy, check.scorer)


def refuse_unknown_scorer(scorer: Scorer) -> None:
    deployed = manifest()
    if scorer.id not in deployed.options(_Published).scorers:
        _refuse("unknown_scorer")
    if scorer.model not in (None, *deployed.routes):
        _refuse("unknown_model")


def _batch_of(draw: NewRun, effects: Sequence[str], settings: Json) -> NewRun:
    """The job that runs `draw` several times."""
    facts = facts_for(DRAW, draw.data["facts"]) | JobFacts(effects=effects)
    each = {
        "task": task_for(DRAW, draw.payload),
        "facts": facts,
        "limits": draw.data["limits"],
        "labels": draw.data["labels"],
    }
    places = places_for(draw.tenant, min(settings["concurrency"], settings["draws"]))
    budgets = Limits(**{name: each["limits"][name] for name in ("budget_tokens", "budget_usd_micros")})
    job = new_job(
        "sample", draw.kind, draw.tenant, {"strategy": None, **settings, "concurrency": places, "draw": each}, budgets
    )
    return replace(job, places=places, starts=settings["draws"])


def _policy_of(name: str, tenant: str | None) -> tuple[Kind, SamplingPolicy]:
    if not re.fullmatch(KIND_PATTERN, name):
        _refuse("invalid_kind")
    if not (kind := manifest().kinds.get(name)):
        _refuse("unknown_kind")
    if not kind.is_for(tenant):
        _refuse("other_tenant")
    return kind, SamplingPolicy.of_kind(request.engine.database, name)[0]


def _admit_scorer(policy: SamplingPolicy, scorer: Scorer) -> None:
    if code := policy.refusal_of(scorer.id, manifest().options(_Published).scorers.get(scorer.id, False), scorer.model):
        _refuse(code)
    refuse_unknown_scorer(scorer)


def _refuse(code: str) -> NoReturn:
    raise Problem(422, code, f"sampling refused ({code})")
