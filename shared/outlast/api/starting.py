"""Start an agent run: afresh, next on a thread, or forked from another."""

import json
import secrets
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Header
from pydantic import BaseModel, ValidationError

from outlast import wire
from outlast.api import views
from outlast.api.admission import admit, kind_for, kind_named, manifest
from outlast.api.bodies import ForkRun, StartRun
from outlast.api.problems import Problem, Reply, invalid, reply
from outlast.api.resolver import app, request
from outlast.api.sampling_admission import admit_answer_check, batch_of
from outlast.engine import runs
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun, ThreadMovedOn
from outlast.engine.workflow import Json
from outlast.kinds import versions
from outlast.loop.limits import Limits, Widens
from outlast.loop.mandate import MAX_PARALLEL_CHILDREN, Mandate
from outlast.loop.manifest import Kind
from outlast.loop.policy import EFFECTS
from outlast.loop.state import LOOP
from outlast.loop.transcript import NoSuchTurn, before_turn

_INHERITED = (
    "system",
    "session",
    "context",
    "metadata",
    "skills",
    "guidance",
    "toolset_instructions",
    "client_tools",
    "workspace",
    "route",
    "mandate",
    "parallel_children",
)
_NEEDS = {
    "system": "allow_system",
    "guidance": "allow_system",
    "history": "allow_history",
    "client_tools": "allow_run_override",
}
IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


@app.endpoint("POST /v1/runs", "caller", wire.Run, status=201)
def start_run(task: StartRun, idempotency_key: IdempotencyKey = None) -> Reply:
    """Start a run"""
    tenant = request.tenant(task.tenant)

    def plan() -> NewRun:
        payload = task.model_dump(
            include={"input", "history", "stream", "memory_scope", *_INHERITED}, exclude_none=True
        )
        thread_id = task.thread_id or (task.state.thread_id if task.state else None)
        if task.state:
            payload["history"] = task.state.messages
        if task.client_toolsets is not None:
            payload["client_tools"] = [tool.model_dump() for toolset in task.client_toolsets for tool in toolset]
        kind = kind_for(task.kind, tenant)
        _check_choices(kind, payload)
        if task.mandate is not None:
            _check_mandate(task.mandate, task.kind, kind)
        if last := thread_id and not task.draws and runs.last_of_thread(request.engine, tenant, thread_id):
            _check_it_can_follow(last, task)
            if not task.state:
                payload |= _following(last, request.services.transcripts.of(last).closed(last))
        if task.input is None:
            if not (kind.has_input_factory or payload.get("history") or payload.get("earlier")):
                raise Problem(422, "invalid_request", "body.input: this run has nothing else to start from.")
            payload["make_input"] = kind.has_input_factory and not payload.get("history")
        new = new_run(task.kind, kind, tenant, thread_id, _narrowing(task), payload)
        _label(new, task.flow_labels or (), task.state.flow_labels if task.state else (), _labels_of(last or None))
        if check := task.answer_check:
            admit_answer_check(check, task.kind)
            new.data.setdefault("facts", {})["answer_retries"] = check.retries
            new.payload["scorer"] = check.scorer.model_dump(exclude_none=True)
        if task.draws:
            return batch_of(new, kind, EFFECTS, {"draws": task.draws, "concurrency": MAX_PARALLEL_CHILDREN})
        if last:
            new.thread_position, new.source = (last.thread_position or 0) + 1, last.id
        return new

    return start_once(plan, tenant, idempotency_key, task)


@app.endpoint("POST /v1/runs/<run_id>/fork", "caller", wire.Run, status=201)
def fork_run(run_id: str, fork: ForkRun, idempotency_key: IdempotencyKey = None) -> Reply:
    """Start a new thread from a copy of a run's conversation"""
    source = request.conversation(run_id)

    def plan() -> NewRun:
        transcript = request.services.transcripts.of(source)
        payload: Json = {name: transcript.task[name] for name in _INHERITED if name in transcript.task}
        try:
            earlier = transcript.closed(source) if fork.turn is None else before_turn(request.engine, source, fork.turn)
        except NoSuchTurn as error:
            raise Problem(422, "no_such_turn", str(error)) from None
        # Trying a fix must not turn a run that could not write into one that can.
        facts = (source.state or {}).get("facts", {})
        narrowing = ({"read_only": True} if transcript.limits.get("read_only") else {}) | _narrowing(fork)
        narrowing |= {"read_only": True} if facts.keys() & {"effects", "replay"} else {}
        payload |= {"input": fork.input, "earlier": earlier, "stream": fork.stream}
        payload |= {name: value for name in ("mandate", "route") if (value := facts.get(name))}
        payload |= {"route": fork.route} if fork.route else {}
        _check_choices(kind := kind_named(source.kind), payload)
        if kind.stores_memory and "memory_scope" in transcript.task:
            payload["memory_scope"] = transcript.task["memory_scope"]
        new = new_run(source.kind, kind, source.tenant, fork.thread_id, narrowing, payload)
        new.data["forked_from"] = {"run_id": source.id, "turn": fork.turn}
        new.source = source.id
        _label(new, _labels_of(source))
        return new

    return start_once(plan, source.tenant, idempotency_key, fork, run_id)


def start_once(
    plan: Callable[[], NewRun], tenant: str | None, idempotency_key: str | None, body: BaseModel, *path: str
) -> Reply:
    engine, key, digest, run = request.engine, None, None, None
    if idempotency_key:
        key, digest = _hash([tenant, idempotency_key]), _hash([*path, body.model_dump(mode="json", exclude_none=True)])
        run = runs.find_by_request(engine, key)
    try:
        run = run or runs.start(engine, plan(), key, digest, partial(admit, tenant, 0))
    except ThreadMovedOn:
        raise Problem(409, "thread_taken", "Another run has taken this place on the thread.") from None
    if run.request_digest != digest:
        raise Problem(422, "idempotency_key_reused", "This Idempotency-Key was used with another body.")
    return reply(views.whole(engine, run), 201)


def _hash(value: object) -> bytes:
    return request.engine.codec.digest(json.dumps(value, sort_keys=True))


def _narrowing(body: BaseModel) -> Json:
    return {name: value for name, value in body if name in Limits.model_fields and value is not None}


def _labels_of(run: Run | None) -> list[str]:
    labels: list[str] = (run.state or {}).get("labels", []) if run else []
    return labels


def _label(new: NewRun, *sources: Iterable[str]) -> None:
    if labels := sorted({label for source in sources for label in source}):
        new.data["labels"] = labels


def _check_mandate(sent: Json, name: str, kind: Kind) -> None:
    try:
        mandate = Mandate.model_validate(sent).received_by(name, kind.mandate)
    except ValidationError as error:
        raise Problem(422, "invalid_mandate", f"The mandate is not valid. {invalid(error.errors()).detail}") from None
    if name in mandate.chain[:-1]:
        raise Problem(422, "cycle", f"The agent {name!r} is already in the mandate's chain.")
    if mandate.is_too_deep:
        raise Problem(422, "depth_exceeded", f"The mandate's chain is deeper than {mandate.max_depth}.")


def _check_it_can_follow(last: Run, task: StartRun) -> None:
    if last.workflow != LOOP or last.purpose != "agent":
        raise Problem(409, "thread_busy", "This thread is a named agent's or a job's, so no run can follow on it.")
    if task.kind != last.kind:
        raise Problem(422, "other_kind", f"This thread belongs to the agent {last.kind!r}.")
    if task.history:
        raise Problem(422, "thread_has_history", "`history` can begin a thread, but this one has begun.")
    if not last.ended_at:
        raise Problem(409, "thread_busy", f"Run {last.id} of this thread has not ended. Steer it, or wait for it.")


def _following(last: Run, messages: list[Json]) -> Json:
    replied_at = request.services.transcripts.of(last).replied_at
    return {"earlier": messages} | ({"earlier_at": replied_at.isoformat()} if replied_at else {})


def _check_choices(kind: Kind, payload: Json) -> None:
    for field, option in _NEEDS.items():
        if (payload.get(field) or (field == "client_tools" and field in payload)) and not getattr(kind, option):
            sent = "client_toolsets" if field == "client_tools" else field
            raise Problem(422, "not_allowed", f"`{sent}` needs `harness.add(..., {option}=True)` for this agent.")
    if "memory_scope" in payload and not kind.stores_memory:
        raise Problem(422, "no_memory_store", "`memory_scope` needs `harness.add(..., memory=True)` for this agent.")
    if payload.get("parallel_children", 0) > max(1, kind.parallel_children):
        raise Problem(422, "widens_profile", f"`parallel_children` is {kind.parallel_children} for this kind of agent.")


def new_run(name: str, kind: Kind, tenant: str | None, thread_id: str | None, narrowing: Json, payload: Json) -> NewRun:
    active = versions.active(request.engine, name)
    if active.version:
        versions.check(request.engine, manifest(), name, active.overlay)
        payload = payload | {"overlay": active.overlay.parts}
    skills = kind.skills if active.overlay.skills is None else [skill.name for skill in active.overlay.skills]
    if unknown := {*payload.get("skills", ())} - {*skills}:
        raise Problem(422, "unknown_skill", f"This agent has no skill named {min(unknown)!r}.")
    try:
        limits = active.overlay.over(kind.limits).narrowed(narrowing).stored()
    except Widens as error:
        raise Problem(422, "widens_profile", f"{error}.") from None
    data: Json = {"limits": limits, "by": request.key.id, "tenant_declared": tenant != request.key.tenant}
    data |= {"facts": {"profile_version": active.version}} if active.version else {}
    return NewRun(LOOP, name, tenant, data, payload | {"salt": secrets.token_hex(16)}, thread_id)
