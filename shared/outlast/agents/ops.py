"""A named agent's op, as a run: gather what it starts from."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage

from outlast.agents import directory
from outlast.agents.directory import SQL, Agent
from outlast.agents.followups import WAKE, begin_followup
from outlast.agents.window import window_of
from outlast.bridge.requests import stop
from outlast.engine.worker import Outcome
from outlast.logs import log_error
from outlast.loop.harness import schedule_of
from outlast.loop.heartbeat import Heartbeat
from outlast.loop.profile import limits_of
from outlast.loop.reset import own_calls
from outlast.loop.runner import Overran
from outlast.loop.setup import HookFailed, call, run_hook
from outlast.loop.step import Proceed, Setup, Step, info_of, may_write_memory
from outlast.loop.transcript import Transcript
from outlast.memory.store import scope_of_agent


def run_as_op(step: Step, proceed: Proceed) -> list[Outcome]:
    if "op" in step.state.facts:
        step.setups.append(_gather)
        step.notes_are_fixed = not step.may_write_memory
        if step.is_turn and not step.transcript.messages:
            step.opening.capabilities.append(AfterTheInput(step))
    return proceed()


def _gather(step: Step, setup: Setup) -> None:
    op, profile = step.state.facts["op"], step.profile
    agent = directory.get(step.engine, step.claim.run.parent or "")
    setup.limits = limits_of(profile)
    if not agent.state.is_schedule:
        setup.task |= {"agent": agent.address, "session": agent.address}
        setup.task |= {"memory_scope": scope_of_agent(agent.address)} if profile.memory else {}
    if op["cause"] == "message":
        row = step.engine.database.one(SQL["read_message"], run_id=agent.id, id=op["message"])
        if not (row and row["payload"]):  # whoever asked has been erased
            raise stop("skipped")
        setup.task |= step.engine.codec.decode(agent.id, row["payload"])
        setup.limits = setup.limits.model_copy(update={"unattended": op["asker"]})
    elif op["cause"] == "followup":
        _follow_up(step, setup, _holder_of(step, "booking"))
    else:
        _tick(step, setup, agent)
    if (name := op["from"].get("transcript")) and (found := step.transcripts.find(f"{agent.id}:{name}")):
        run, earlier = found
        setup.task["earlier"] = window_of(run, earlier, profile.window, setup.limits.max_request_bytes)
        setup.task |= {"earlier_at": earlier.replied_at.isoformat()} if earlier.replied_at else {}
        step.kept["notes"] = earlier.kept.get("notes") if profile.context_reset else None
    if profile.memory and profile.memory.keep == "state":
        step.kept["memory"] = _holder_of(step, "memory").kept.get("memory", {})
    if profile.episodes and not agent.state.is_schedule and may_write_memory(setup.limits, profile):
        step.facts["makes_episode"] = True


def _holder_of(step: Step, part: str) -> Transcript:
    name = step.state.facts["op"]["from"].get(part)
    found = name and step.transcripts.find(f"{step.claim.run.parent}:{name}")
    return found[1] if found else Transcript()


def _follow_up(step: Step, setup: Setup, booked_in: Transcript) -> None:
    setup.task |= {"input": WAKE, "context": booked_in.task.get("context", {})}
    setup.limits = begin_followup(step, booked_in.kept, setup.limits, step.profile)
    if cap := setup.limits.max_total_tokens:
        if (left := cap - step.state.facts["chain_tokens"]) <= 0:
            raise stop("tokens_exhausted")
        setup.limits = setup.limits.narrowed({"max_total_tokens": left})


def _tick(step: Step, setup: Setup, agent: Agent) -> None:
    theirs = schedule_of(step.harness, agent.name) if agent.state.is_schedule else step.profile.heartbeat
    custom = None
    setup.limits = setup.limits.model_copy(update=theirs.bounds if theirs else {})  # they outrank an overlay's
    if agent.heartbeat:
        custom = Heartbeat.model_validate(step.engine.codec.decode(agent.id, agent.heartbeat), extra="ignore")
        own_prompt = "prompt" in custom.model_fields_set or not theirs
        prompt, setup.limits = (custom if own_prompt else theirs or custom).prompt, custom.within(theirs, setup.limits)
    elif theirs:
        prompt, setup.limits = theirs.prompt, theirs.limits(setup.limits)
    else:
        raise stop("skipped")  # a deploy has removed it
    setup.task["input"] = prompt
    for heartbeat in filter(None, (theirs, custom)):
        setup.task |= {"route": heartbeat.route} if heartbeat.route else {}
        step.new_labels |= {*heartbeat.flow_labels}
    if theirs and theirs.precheck:
        info = info_of(step.claim.run, setup.task)
        try:
            wanted = run_hook(step, call(theirs.precheck, info), step.harness.hook_timeout)
        except HookFailed as failed:
            if not isinstance(failed.__cause__, Overran):
                raise
            log_error("a precheck passed `hook_timeout`", failed.__cause__, run_id=info.run_id)
            wanted = False
        if not wanted:
            raise stop("skipped")


@dataclass
class AfterTheInput(AbstractCapability[Any]):
    step: Step

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        if not (calls := own_calls(self.step, messages)):
            return messages
        last: Any = messages[-1]
        return [*messages, *calls[:-1], replace(last, parts=calls[-1].parts)]
