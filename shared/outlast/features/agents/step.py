"""A named agent's op, as a run: gather what it starts from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from outlast.bridge.requests import stop
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.agents import AgentFacts, AgentOptions, OpStart, directory
from outlast.features.agents.directory import SQL, Agent
from outlast.features.agents.options import Heartbeat
from outlast.features.agents.window import window_of
from outlast.features.followups import WAKE, FollowupFacts, FollowupOptions, followup_limits, woken_by
from outlast.harness import schedule_of
from outlast.logs import log_error
from outlast.loop import passages
from outlast.loop.context import RunInfo
from outlast.loop.hooks import Offered, Prepared, Recorded, StepHooks
from outlast.loop.limits import Limits
from outlast.loop.profile import limits_of
from outlast.loop.reminders import RemindAfterTheInput
from outlast.loop.retrying import resumption
from outlast.loop.runner import Overran
from outlast.loop.step import Step, info_of
from outlast.loop.stored import LoopTask
from outlast.loop.transcript import Transcript
from outlast.loop.user_code import HookFailed, call, run_hook


class RunAsOp(StepHooks):
    window: passages.Stored | None = None

    def begin(self, step: Step) -> Prepared | None:
        if not (op := (facts := AgentFacts.of(step.facts)).op):
            return None
        agent = directory.get(step.engine, step.claim.run.parent or "")
        if "resumes" in op:
            return _resumed(step, facts.holder_of("transcript", agent.id), op["resumes"])
        task = LoopTask() if agent.state.is_schedule else LoopTask(agent=agent.address, session=agent.address)
        if op["cause"] == "message":
            start = _message(step, agent, op)
        else:
            start = _followup(step, agent) if op["cause"] == "followup" else _tick(step, agent, task)
        assert start.limits
        task.update(start.task)
        if (holder := facts.holder_of("transcript", agent.id)) and (found := step.worker.transcripts.find(holder)):
            # Not this op's own limits: what its window leaves out is gone for the later ops too.
            window = window_of(*found, step.options(AgentOptions).window, limits_of(step.profile))
            self.window = passages.store(step.engine, step.claim.run, window, found[1].task)
            task.update(found[1].as_earlier([]) | self.window.task)
        return replace(start, task=task)

    def offer(self, step: Step) -> Offered | None:
        is_first_turn = step.is_turn and not step.transcript.messages
        return Offered(capabilities=[RemindAfterTheInput()]) if is_first_turn and AgentFacts.of(step.facts).op else None

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        return Recorded(sql=[self.window.hook]) if self.window and outcomes[-1].type == "prepared" else None


def _resumed(step: Step, source_id: str | None, limits: Json) -> Prepared:
    source, _ = step.worker.transcripts.get(source_id or "")
    where = resumption(step.engine, source)
    where = replace(where, transcript=where.transcript.without_held_steers())
    return Prepared(resumption=where, limits=Limits.model_validate(limits) if limits else where.state.limits)


def _message(step: Step, agent: Agent, op: OpStart) -> Prepared:
    row = step.engine.database.one(SQL["read_message"], run_id=agent.id, id=op["message"])
    if not (row and row["payload"]):  # whoever asked has been erased
        raise stop("skipped")
    limits = limits_of(step.profile).model_copy(update={"unattended": op["asker"]})
    task = step.engine.codec.decode(agent.id, row["payload"])
    return Prepared(facts=task.pop("facts", {}), task=task, limits=limits)  # those of a run that asks it as a peer


def _followup(step: Step, agent: Agent) -> Prepared:
    holder = AgentFacts.of(step.facts).holder_of("booking", agent.id)
    booked_in = found[1] if holder and (found := step.worker.transcripts.find(holder)) else Transcript()
    limits = followup_limits(limits_of(step.profile), step.options(FollowupOptions))
    if cap := limits.max_total_tokens:
        if (left := cap - FollowupFacts.of(step.facts).chain_tokens) <= 0:
            raise stop("tokens_exhausted")
        limits = limits.narrowed({"max_total_tokens": left})
    task = LoopTask(input=WAKE, context=LoopTask.of(booked_in.task).context)
    return Prepared(task=task, limits=limits, kept=woken_by(booked_in.kept))


def _tick(step: Step, agent: Agent, task: LoopTask) -> Prepared:
    theirs = schedule_of(step.harness, agent.name) if agent.state.is_schedule else step.options(AgentOptions).heartbeat
    custom = None
    limits = limits_of(step.profile).model_copy(update=theirs.bounds if theirs else {})  # they outrank an overlay's
    if agent.heartbeat:
        custom = Heartbeat.model_validate(step.engine.codec.decode(agent.id, agent.heartbeat), extra="ignore")
        own_prompt = "prompt" in custom.model_fields_set or not theirs
        prompt, limits = (custom if own_prompt else theirs or custom).prompt, custom.within(theirs, limits)
    elif theirs:
        prompt, limits = theirs.prompt, theirs.limits(limits)
    else:
        raise stop("skipped")  # a deploy has removed it
    for heartbeat in filter(None, (theirs, custom)):  # they count even if the tick is skipped
        step.pending.labels.update(heartbeat.flow_labels)
    if theirs and theirs.precheck and not _is_wanted(step, theirs.precheck, info_of(step.claim.run, task)):
        raise stop("skipped")
    route = (custom.route if custom else None) or (theirs.route if theirs else None)
    return Prepared(task=LoopTask(input=prompt, route=route), limits=limits)


def _is_wanted(step: Step, precheck: Callable[..., Any], info: RunInfo) -> object:
    try:
        return run_hook(step, call(precheck, info), step.harness.hook_timeout)
    except HookFailed as failed:
        if not isinstance(failed.__cause__, Overran):
            raise
        log_error("a precheck passed `hook_timeout`", failed.__cause__, run_id=info.run_id)
        return False
