"""What every route that starts a run shares."""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Header
from pydantic import BaseModel

from outlast.api import views
from outlast.api.admission import admit
from outlast.api.hooks import api_hooks
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import request
from outlast.engine import history, runs
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun, ThreadMovedOn
from outlast.engine.workflow import Json
from outlast.loop.hooks import Prepared, agreed, joined
from outlast.loop.limits import Limits, Widens
from outlast.loop.manifest import Kind
from outlast.loop.state import LOOP, labels_in, start_of, under_budgets_above
from outlast.loop.stored import LoopTask, facts_in

_NEEDS = {
    "system": "allow_system",
    "guidance": "allow_system",
    "history": "allow_history",
    "client_tools": "allow_run_override",
}
IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


def start_once(
    plan: Callable[[], NewRun], tenant: str | None, idempotency_key: str | None, body: BaseModel, *path: str
) -> Reply:
    return reply(views.whole(request.engine, started_once(plan, tenant, idempotency_key, body, *path)), 201)


def started_once(
    plan: Callable[[], NewRun], tenant: str | None, idempotency_key: str | None, body: BaseModel, *path: str
) -> Run:
    engine, key, digest, run = request.engine, None, None, None
    if idempotency_key:
        key, digest = _hash([tenant, idempotency_key]), _hash([*path, body.model_dump(mode="json", exclude_none=True)])
        run = runs.find_by_request(engine, key)
    try:
        if not run:
            new = replace(plan(), traceparent=_valid(request.traceparent))
            run = runs.start(engine, new, key, digest, partial(admit, tenant, 0, starts=new.starts))
    except ThreadMovedOn:
        raise Problem(409, "thread_taken", "Another run has taken this place on the thread.") from None
    except Problem:  # perhaps only because a twin of this request has got in since we looked
        if not (run := runs.find_by_request(engine, key) if key else None):
            raise
    if run.request_digest != digest:
        raise Problem(422, "idempotency_key_reused", "This Idempotency-Key was used with another body.")
    return run


def _valid(traceparent: str | None) -> str | None:
    """W3C Trace Context says to ignore any other."""
    found = re.fullmatch(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}", traceparent or "")
    return found[0] if found else None


def _hash(value: object) -> bytes:
    return request.engine.codec.digest(json.dumps(value, sort_keys=True))


def new_run(name: str, kind: Kind, tenant: str | None, thread_id: str | None, narrowing: Json, task: Json) -> NewRun:
    """An agent's run, under its profile as that stands now."""
    kind, added = resolved(name, kind)
    task = task | added.task | LoopTask(salt=secrets.token_hex(16))
    check_task(kind, task)
    return NewRun(LOOP, name, tenant, first_event(tenant, narrowed(kind, narrowing), added.facts), task, thread_id)


def resolved(name: str, kind: Kind) -> tuple[Kind, Prepared]:
    found = [each for hooks in api_hooks() if (each := hooks.resolve(name, kind))]
    changes: Json = reduce(partial(agreed, "kind"), (changes for changes, _ in found), {})
    return kind.model_copy(update=changes), joined(prepared for _, prepared in found) or Prepared()


def check_task(kind: Kind, task: Json) -> None:
    for field, option in _NEEDS.items():
        if (task.get(field) or (field == "client_tools" and field in task)) and not getattr(kind, option):
            sent = "client_toolsets" if field == "client_tools" else field
            raise Problem(422, "not_allowed", f"`{sent}` needs `harness.add(..., {option}=True)` for this agent.")
    for hooks in api_hooks():
        hooks.check(kind, task)


def narrowing_in(body: BaseModel) -> Json:
    return {name: value for name, value in body if name in Limits.model_fields and value is not None}


def narrowed(kind: Kind, narrowing: Json) -> Limits:
    try:
        return kind.limits.narrowed(narrowing)
    except Widens as error:
        raise Problem(422, "widens_profile", f"{error}.") from None


def caught_up(source: Run) -> Run:
    """With the facts and labels of the events that it has not decided on, and never will if it was cancelled."""
    facts, labels = facts_in(source.state), {*labels_in(source.state)}
    for event in history.read(request.engine, source.id, source.decided, source.sequence):
        facts, labels = facts | facts_in(event.data), labels.union(labels_in(event.data))
    return replace(source, state=(source.state or {}) | {"facts": facts, "labels": sorted(labels)})


def limits_from(source: Run, kind: Kind, named: Json) -> Limits:
    """For a fork or a retry: no freer than its source or its profile, but for the bounds that the caller has named."""
    today, had = narrowed(kind, named), request.services.transcripts.of(source).limits
    had = under_budgets_above(Limits.model_validate(had), facts_in(source.state)).stored()
    return today.at_most({name: value for name, value in had.items() if name not in (*named, "model_attempts")})


def first_event(tenant: str | None, limits: Limits, facts: Json, labels: Iterable[str] = ()) -> Json:
    return start_of(limits, facts, labels, tenant_declared=tenant != request.key.tenant) | {"by": request.key.id}
