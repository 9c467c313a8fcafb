"""Take a step through the features' hooks, one phase after another."""

import secrets
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from pydantic_ai import Agent, RunUsage

from outlast.bridge.importing import export_prompt
from outlast.bridge.members import model_selection
from outlast.bridge.requests import Halt
from outlast.engine.codec import CorruptHistory
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.call import make_call
from outlast.loop.definition import Definition, Profile
from outlast.loop.feature import options_off_for
from outlast.loop.hooks import Prepared, agreed, joined
from outlast.loop.limits import Bounds, Limits
from outlast.loop.names import DEFAULT_MODEL
from outlast.loop.retrying import Resumption
from outlast.loop.step import Step, failure
from outlast.loop.stops import interruption
from outlast.loop.stored import LoopFacts, LoopTask
from outlast.loop.turn import failed_turn, take_turn
from outlast.loop.user_code import HookFailed, call, run_hook


def run_phases(step: Step) -> list[Outcome]:
    outcomes = None
    try:
        inherited = None if step.task.salt else _inherited_task(step)
        step, outcomes = _resolve(_with_task(step, inherited) if inherited else step)
        step = replace(step, interceptors=[*filter(None, (hooks.intercept(step) for hooks in step.hooks))])
        if not (step.is_call or outcomes or step.state.prepared):
            outcomes = _prepare(step, inherited)
        if not step.is_call:
            outcomes = outcomes or interruption(step.claim.stop)
    except Halt as halt:
        outcomes = [Outcome(halt.type, dict(halt.data))]
    except CorruptHistory as error:
        outcomes = [failure("turn_failed", "corrupt_history", error)]
    except HookFailed as failed:
        assert isinstance(failed.__cause__, Exception)
        outcomes = [failed_turn(step, failed.__cause__, RunUsage())]
    if not outcomes:
        if step.route and not LoopFacts.of(step.facts).route:  # not before, since a setup may choose another
            step.pending.facts |= LoopFacts(route=step.route)
        step = replace(step, offered=joined(hooks.offer(step) for hooks in step.hooks) or step.offered)
        outcomes = next(filter(None, (hooks.instead(step) for hooks in step.hooks)), None)
        outcomes = outcomes or (take_turn(step) if step.is_turn else make_call(step))
    if step.pending.our_failure:
        raise step.pending.our_failure
    return _record(step, outcomes)


def _inherited_task(step: Step) -> Json:
    return reduce(partial(agreed, "task"), (hooks.inherited_task(step) or {} for hooks in step.hooks))


def _with_task(step: Step, task: Json) -> Step:
    return replace(step, task=LoopTask.of(step.task | task))


def _resolve(step: Step) -> tuple[Step, list[Outcome] | None]:
    """With its events, if it can go no further."""
    resolved, theirs = joined(hooks.resolve(step) for hooks in step.hooks), step.definition
    if resolved:
        step.pending.add(resolved)
        profile = theirs.profile.model_copy(update=resolved.profile | options_off_for(resolved.heirs))
        policies = (*resolved.policies, *theirs.policies)
        theirs = replace(theirs, agent=resolved.agent or theirs.agent, profile=profile, policies=policies)
        theirs = replace(theirs, deps=resolved.deps or theirs.deps)
        step = replace(step, definition=theirs, policies_above=resolved.policies)
        if resolved.end:
            return step, [resolved.end]
    models, route = step.harness.models, LoopFacts.of(step.facts).route or step.task.route or step.profile.route
    if route not in (None, DEFAULT_MODEL, *models):
        type = "tool_failed" if step.is_call else "turn_failed"
        return step, [
            failure(type, "unknown_model", f"There is no model named {route!r}.", blocked=not step.task.route)
        ]
    if route not in (None, DEFAULT_MODEL) or not theirs.agent.model:
        step = replace(step, model=models.get(route or DEFAULT_MODEL))
    step = replace(step, route=route) if route else step
    return _with_own_agent(step, **resolved.own_agent) if resolved and resolved.own_agent else step, None


def _with_own_agent(step: Step, model: Any = None, **options: Any) -> Step:
    theirs = step.definition
    model = step.harness.models.get(model, model) if isinstance(model, str) else model or step.model
    selection = model_selection(theirs.agent, model)
    agent = Agent(name=theirs.agent.name, defer_model_check=True, **selection, **options)
    deps = theirs.deps if selection["capabilities"] else None  # only the user's choice of a model can need them
    profile = Profile(**{name: getattr(theirs.profile, name) for name in Bounds.model_fields})
    return replace(step, model=None, definition=Definition(agent, profile, (), deps, theirs.input_factory))


def _prepare(step: Step, inherited: Json | None) -> list[Outcome] | None:
    """None if nothing needs fixing, so that a plain run has no such step."""
    begun = joined([Prepared(task=inherited) if inherited else None, *(hooks.begin(step) for hooks in step.hooks)])
    if begun and begun.resumption:
        return [_resume(step, begun.resumption, begun.limits or step.state.limits)]
    if begun:
        step = replace(
            _with_task(step, begun.task), state=replace(step.state, limits=begun.limits or step.state.limits)
        )
    added = joined([*(hooks.prepare(step) for hooks in step.hooks), _make_input(step)])
    if not (parts := [part for part in (begun, added) if part]):
        return None
    limits, task = step.state.limits, LoopTask() if step.task.salt else LoopTask(salt=secrets.token_hex(16))
    said: Json = {}
    for part in parts:
        step.pending.add(part)
        limits = reduce(Limits.at_most, part.narrowings, limits)
        task.update(part.task)
        said |= part.said
        step.pending.kept |= part.kept
    steers = [Outcome("steered", {"id": id, "by": "outlast"}, {"input": text}) for id, text in said.items()]
    return [*steers, Outcome("prepared", {"limits": limits.stored()}, {"task": task, "kept": step.pending.kept})]


def _resume(step: Step, resumption: Resumption, limits: Limits) -> Outcome:
    step.pending.facts = {name: value for name, value in resumption.state.facts.items() if name not in step.facts}
    step.pending.labels.update(resumption.state.labels)
    return Outcome("prepared", resumption.data(limits), resumption.transcript.snapshot())


def _make_input(step: Step) -> Prepared | None:
    if not step.task.make_input:
        return None

    async def make() -> object:
        assert step.definition.input_factory
        async with step.deps() as deps:
            return export_prompt(await call(step.definition.input_factory, step.info, deps))

    return Prepared(task=LoopTask(input=run_hook(step, make(), step.harness.model_timeout), make_input=False))


def _record(step: Step, outcomes: list[Outcome]) -> list[Outcome]:
    if recorded := joined(hooks.record(step, outcomes) for hooks in step.hooks):
        step.pending.add(recorded)
        first, *rest = *outcomes[:-1], recorded.last or outcomes[-1]
        first.data.update(recorded.data)
        first.hooks.extend(recorded.sql)
        for position, more in recorded.calls.items():
            first.data["calls"][position] |= more
        outcomes = [first, *recorded.events, *rest]
    if step.pending.facts:
        outcomes[0].data["facts"] = step.pending.facts
    if gained := step.pending.labels - {*step.state.labels}:
        outcomes[0].data["labels"] = sorted(gained)
    return outcomes
