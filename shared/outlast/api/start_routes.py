"""Start an agent run: afresh, next on a thread, or forked from another."""

from dataclasses import replace
from datetime import timedelta
from functools import reduce
from typing import Any

from pydantic import ValidationError, create_model
from pydantic_core import to_json

from outlast import wire
from outlast.api import views
from outlast.api.admission import kind_for
from outlast.api.bodies import ForkRun, LoopStart, Steer
from outlast.api.decisions import check_against
from outlast.api.hooks import api_hooks
from outlast.api.problems import Problem, Reply, invalid, reply
from outlast.api.resolver import app, request
from outlast.api.rewinding import rewound
from outlast.api.starting import (
    IdempotencyKey,
    caught_up,
    limits_from,
    narrowing_in,
    new_run,
    resolved,
    start_once,
    started_once,
)
from outlast.engine import runs
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun
from outlast.loop.feature import facts_for, features, task_for
from outlast.loop.hooks import Prepared, joined
from outlast.loop.limits import YEAR_SECONDS, Limits
from outlast.loop.manifest import Kind
from outlast.loop.state import LOOP, START, labels_in
from outlast.loop.stored import FORK, LoopFacts, LoopTask, facts_in
from outlast.loop.transcript import NoSuchTurn, before_turn

MAX_LABELS = 4096
_TASK_FIELDS = {*LoopTask.heirs, *(name for feature in features() if feature.task for name in feature.task.heirs)}

StartRun: Any = create_model("StartRun", __base__=(*(hooks.fields for hooks in api_hooks() if hooks.fields), LoopStart))


@app.endpoint("POST /v1/runs", "caller", wire.Run, status=201)
def start_run(task: StartRun, idempotency_key: IdempotencyKey = None) -> Reply:
    """Start a run"""
    return reply(views.whole(request.engine, start(task, idempotency_key)), 201)


def start(task: LoopStart, idempotency_key: str | None) -> Run:
    tenant = request.tenant(task.tenant)
    return started_once(lambda: _plan(task, tenant), tenant, idempotency_key, task)


def _plan(body: LoopStart, tenant: str | None) -> NewRun:
    task = body.model_dump(include=_TASK_FIELDS, exclude_none=True)
    thread_id, labels = body.thread_id, [*(body.flow_labels or ())]
    if body.state:
        thread_id, labels = thread_id or body.state.thread_id, labels + body.state.flow_labels
        task |= LoopTask(history=body.state.messages)
    if body.client_toolsets is not None:
        task |= LoopTask(client_tools=[tool.model_dump() for toolset in body.client_toolsets for tool in toolset])
    kind = kind_for(body.kind, tenant)
    task |= _checked_input(kind, body)
    if last := thread_id and body.joins_its_thread and runs.last_of_thread(request.engine, tenant, thread_id):
        _check_it_can_follow(last, body)
        labels += labels_in(caught_up(last).state)
        if not body.state:
            transcript = request.services.transcripts.of(last)
            task |= transcript.as_earlier(transcript.to_go_on_from(last))
    if body.rewind:
        task |= rewound(request.conversation(body.rewind), body.rewind_input_id, last or None, LoopTask.of(task), kind)
    if body.input is None and not kind.function:
        if not (kind.has_input_factory or LoopTask.of(task).history or LoopTask.of(task).earlier):
            raise Problem(422, "invalid_request", "body.input: this run has nothing else to start from.")
        task |= LoopTask(make_input=kind.has_input_factory and not LoopTask.of(task).history)
    new = new_run(body.kind, kind, tenant, thread_id, narrowing_in(body), task)
    if len({*labels}) > MAX_LABELS:
        raise Problem(422, "invalid_request", f"body.flow_labels: a thread holds {MAX_LABELS:,} labels at most.")
    new.data["labels"] = sorted({*labels})
    if last:
        new.thread_position, new.source = (last.thread_position or 0) + 1, last.id
    new = reduce(lambda new, hooks: hooks.start(body, kind, new), api_hooks(), new)
    if body.tags:
        new.data["facts"] |= LoopFacts(tags=body.tags)
    if (seconds := _seconds_until_it_begins(body)) > 0:
        new.data |= {"waiting_for": START, "retry_after": seconds}
    return new


def _seconds_until_it_begins(body: LoopStart) -> float:
    seconds = (body.start_at - request.engine.now() if body.start_at else body.delay or timedelta()).total_seconds()
    if seconds > YEAR_SECONDS:
        raise Problem(422, "invalid_request", "A run can wait for a year at most before it begins.")
    return seconds


def _checked_input(kind: Kind, body: LoopStart) -> LoopTask:
    if not kind.function:
        try:
            return (
                LoopTask() if body.input is None else LoopTask(input=Steer.model_validate({"input": body.input}).input)
            )
        except ValidationError as error:
            raise invalid({**each, "loc": ("body", *each["loc"])} for each in error.errors()) from None
    if body.input is None and not kind.function.needs_input:
        return LoopTask(input_is_json=True)
    check_against(kind.function.input_schema, body.input, "invalid_request", "body.input", "the function's parameter")
    return LoopTask(input=to_json(body.input).decode(), input_is_json=True)


@app.endpoint("POST /v1/runs/<run_id>/fork", "caller", wire.Run, status=201)
def fork_run(run_id: str, fork: ForkRun, idempotency_key: IdempotencyKey = None) -> Reply:
    """Start a new thread from a copy of a run's conversation"""
    source = request.conversation(run_id)
    return start_once(lambda: _plan_fork(fork, caught_up(source)), source.tenant, idempotency_key, fork, run_id)


def _plan_fork(fork: ForkRun, source: Run) -> NewRun:
    transcript, facts = request.services.transcripts.of(source), facts_in(source.state)
    kind = kind_for(source.kind, source.tenant)
    if source.parent and not transcript.task:  # which also holds what binds it
        raise Problem(422, "no_such_turn", f"Run {source.id} has not been given its task, so there is nothing to fork.")
    try:
        earlier = (
            transcript.to_go_on_from(source) if fork.turn is None else before_turn(request.engine, source, fork.turn)
        )
    except NoSuchTurn as error:
        raise Problem(422, "no_such_turn", str(error)) from None
    added = joined(hooks.fork(source, kind) for hooks in api_hooks()) or Prepared()
    route = LoopTask(route=chosen) if (chosen := LoopFacts.of(facts).route) else LoopTask()
    task = task_for(FORK, transcript.task) | route | added.task | fork.model_dump(include={"route"}, exclude_none=True)
    task |= LoopTask(input=fork.input, earlier=earlier, stream=fork.stream)
    new = new_run(source.kind, kind, source.tenant, fork.thread_id, {}, task)
    limits = limits_from(source, resolved(source.kind, kind)[0], narrowing_in(fork))
    new.data |= {"limits": reduce(Limits.at_most, added.narrowings, limits).stored(), "labels": labels_in(source.state)}
    new.data["forked_from"] = {"run_id": source.id, "turn": fork.turn}
    new.data["facts"] |= facts_for(FORK, facts) | added.facts
    return replace(new, source=source.id)


def _check_it_can_follow(last: Run, task: LoopStart) -> None:
    if last.workflow != LOOP or last.purpose != "agent":
        raise Problem(409, "thread_busy", "This thread is a named agent's or a job's, so no run can follow on it.")
    if task.kind != last.kind:
        raise Problem(422, "other_kind", f"This thread belongs to the agent {last.kind!r}.")
    if task.history:
        raise Problem(422, "thread_has_history", "`history` can begin a thread, but this one has begun.")
    if not last.ended_at:
        raise Problem(409, "thread_busy", f"Run {last.id} of this thread has not ended. Steer it, or wait for it.")
