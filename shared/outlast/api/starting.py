"""What every route that starts a run shares."""

import json
import secrets
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Header
from pydantic import BaseModel

from outlast.api import views
from outlast.api.admission import admit
from outlast.api.hooks import api_hooks
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import request
from outlast.engine import runs
from outlast.engine.runs import NewRun, ThreadMovedOn
from outlast.engine.workflow import Json
from outlast.loop.hooks import Prepared, agreed, joined
from outlast.loop.limits import Limits, Widens
from outlast.loop.manifest import Kind
from outlast.loop.state import LOOP, start_of
from outlast.loop.stored import LoopTask

IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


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


def new_run(name: str, kind: Kind, tenant: str | None, thread_id: str | None, narrowing: Json, task: Json) -> NewRun:
    """An agent's run, under its profile as that stands now."""
    resolved = [found for hooks in api_hooks() if (found := hooks.resolve(name, kind))]
    kind = kind.model_copy(update=reduce(partial(agreed, "kind"), (changes for changes, _ in resolved), {}))
    added = joined(prepared for _, prepared in resolved) or Prepared()
    task = task | added.task | LoopTask(salt=secrets.token_hex(16))
    for hooks in api_hooks():
        hooks.check(kind, task)
    try:
        limits = kind.limits.narrowed(narrowing)
    except Widens as error:
        raise Problem(422, "widens_profile", f"{error}.") from None
    return NewRun(LOOP, name, tenant, first_event(tenant, limits, added.facts), task, thread_id)


def first_event(tenant: str | None, limits: Limits, facts: Json, labels: Iterable[str] = ()) -> Json:
    return start_of(limits, facts, labels, tenant_declared=tenant != request.key.tenant) | {"by": request.key.id}
