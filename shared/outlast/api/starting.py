"""Start an agent run: afresh, next on a thread, or forked from another."""

import hashlib
import json
import secrets
from collections.abc import Callable
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Header
from pydantic import BaseModel

from outlast import wire
from outlast.api import store, views
from outlast.api.bodies import ForkRun, StartRun
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine import runs
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun, ThreadMovedOn
from outlast.engine.workflow import Json
from outlast.loop.flow import AGENT_LOOP
from outlast.loop.limits import Limits, Widens
from outlast.loop.transcript import NoSuchTurn, before_turn

IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


@app.endpoint("POST /v1/runs", "caller", wire.Run, status=201)
def start_run(task: StartRun, idempotency_key: IdempotencyKey = None) -> Reply:
    """Start a run"""
    tenant = request.tenant(task.tenant)

    def plan() -> NewRun:
        payload = task.model_dump(
            include={"input", "system", "history", "session", "context", "stream"}, exclude_none=True
        )
        new = _new_run(task.kind, tenant, task.thread_id, _narrowing(task), payload)
        if last := task.thread_id and runs.last_of_thread(request.engine, tenant, task.thread_id):
            _check_it_can_follow(last, task)
            new.thread_position = last.thread_position + 1
            new.payload["earlier"] = request.services.transcripts.of(last).closed(last)
        return new

    return _start_once(plan, tenant, idempotency_key, task)


@app.endpoint("POST /v1/runs/<run_id>/fork", "caller", wire.Run, status=201)
def fork_run(run_id: str, fork: ForkRun, idempotency_key: IdempotencyKey = None) -> Reply:
    """Start a new thread from a copy of a run's conversation"""
    source = request.run(run_id)

    def plan() -> NewRun:
        transcript = request.services.transcripts.of(source)
        payload: Json = {
            name: transcript.task[name] for name in ("system", "session", "context") if name in transcript.task
        }
        try:
            earlier = transcript.closed(source) if fork.turn is None else before_turn(request.engine, source, fork.turn)
        except NoSuchTurn as error:
            raise Problem(422, "no_such_turn", str(error)) from None
        # Trying a fix must not turn a run that could not write into one that can.
        inherited = {"read_only": True} if transcript.limits["read_only"] else {}
        payload |= {"input": fork.input, "earlier": earlier, "stream": fork.stream}
        new = _new_run(source.kind, source.tenant, fork.thread_id, inherited | _narrowing(fork), payload)
        new.data["forked_from"] = {"run_id": source.id, "turn": fork.turn}
        return new

    return _start_once(plan, source.tenant, idempotency_key, fork, run_id)


def _start_once(
    plan: Callable[[], NewRun], tenant: str | None, idempotency_key: str | None, body: BaseModel, *path: str
) -> Reply:
    engine, key, digest, run = request.engine, None, None, None
    if idempotency_key:
        key, digest = _hash([tenant, idempotency_key]), _hash([*path, body.model_dump(exclude_none=True)])
        run = runs.find_by_request(engine, key)
    try:
        run = run or runs.start(engine, plan(), key, digest)
    except ThreadMovedOn:
        raise Problem(409, "thread_taken", "Another run has taken this place on the thread.") from None
    if run.request_digest != digest:
        raise Problem(422, "idempotency_key_reused", "This Idempotency-Key was used with another body.")
    return reply(views.whole(engine, run), 201)


def _hash(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _narrowing(body: BaseModel) -> Json:
    return body.model_dump(include=set(Limits.model_fields), exclude_none=True)


def _check_it_can_follow(last: Run, task: StartRun) -> None:
    if task.kind != last.kind:
        raise Problem(422, "other_kind", f"This thread belongs to the agent {last.kind!r}.")
    if task.history:
        raise Problem(422, "thread_has_history", "`history` can begin a thread, but this one has begun.")
    if not last.ended_at:
        raise Problem(409, "thread_busy", f"Run {last.id} of this thread has not ended. Steer it, or wait for it.")


def _new_run(name: str, tenant: str | None, thread_id: str | None, narrowing: Json, payload: Json) -> NewRun:
    manifest = store.read_manifest(request.engine.database)
    kinds = manifest.kinds if manifest else {}
    if not (kind := kinds.get(name)):
        known = ", ".join(sorted(kinds)) or "none"
        raise Problem(422, "unknown_kind", f"There is no agent of kind {name[:64]!r}. Deployed: {known}.")
    for field, allowed in (("system", kind.allow_system), ("history", kind.allow_history)):
        if payload.get(field) and not allowed:
            raise Problem(422, "not_allowed", f"`{field}` needs `harness.add(..., allow_{field}=True)` for this agent.")
    try:
        limits = kind.limits.narrowed(narrowing).model_dump()
    except Widens as error:
        raise Problem(422, "widens_profile", f"{error}.") from None
    data = {"limits": limits, "by": request.key.id, "tenant_declared": tenant != request.key.tenant}
    return NewRun(AGENT_LOOP.name, name, tenant, data, payload | {"salt": secrets.token_hex(16)}, thread_id)
