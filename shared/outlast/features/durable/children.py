"""An added agent that durable code runs is a child run, under all that binds its parent."""

from dataclasses import asdict
from typing import Any

from pydantic_ai import RunUsage

from outlast.bridge import messages as codec
from outlast.bridge.importing import export_prompt
from outlast.engine import history, runs
from outlast.engine.core import Engine
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.durable import DurableFacts, DurableTask
from outlast.features.durable.journal import Note
from outlast.features.durable.steps import Call, failure_note
from outlast.features.mesh import MeshFacts, MeshOptions, MeshTask
from outlast.features.mesh.options import Mandate, StoredMandate
from outlast.features.spend import SpendFacts
from outlast.loop.definition import Definition
from outlast.loop.feature import facts_for, task_for
from outlast.loop.limits import FROM_THE_PARENT
from outlast.loop.profile import limits_of
from outlast.loop.state import State, start_of
from outlast.loop.stored import DELEGATE, LoopFacts, LoopTask, facts_in

MAX_DEPTH = 16
_OBSTACLES = {*LoopFacts(blocked=True, may_be_blocked=True), *SpendFacts(parked_until=0)}


async def run_as_a_child(call: Call, child: Definition, prompt: Any, deps: Json | None, options: Json) -> Json:
    step, journal, kind = call.entry.step, call.entry.journal, child.agent.name or ""
    above = [*MeshTask.of(step.task).kinds_above, step.claim.run.kind]
    own = LoopTask(
        input=export_prompt(prompt) if prompt else None, earlier=codec.dump(options.get("message_history", ()))
    )
    task = task_for(DELEGATE, step.task) | own | MeshTask(kinds_above=above) | DurableTask(given_deps=deps)

    def open(earlier: Json | None) -> Note:
        source = runs.find(step.engine, earlier["run_id"]) if earlier else None
        if earlier and not source:
            return failure_note(
                "RuntimeError", "The child that this run goes on from has been deleted. Its outcome is unknown."
            )
        state = journal.state.noting(step.pending.facts).adding({}, 0, step.pending.labels)
        mandate = _mandate_for(state, child)
        if child.profile.tenant not in (None, step.claim.run.tenant):
            return failure_note("RuntimeError", f"The kind {kind!r} is for another tenant.")
        if len(above) > MAX_DEPTH or (mandate and mandate.is_too_deep):
            return failure_note(
                "RuntimeError", f"Agents may run each other {mandate.max_depth if mandate else MAX_DEPTH} deep."
            )
        facts = DurableFacts(goes_on_from=source.id) if source and (source.state or {}).get("prepared") else {}
        name, start = f"f{call.fresh_name()}", _start(state, child, mandate, _usage_left(options), facts)
        data = {"child": name, "kind": kind, "start": start, "delegations": mandate.max_delegations if mandate else 0}
        return Note({"run_id": f"{step.info.run_id}:{name}"}, data=data, payload={"for_the_child": task})

    def take(opened: Json, ended_by: int) -> Note:
        run, transcript = step.worker.transcripts.get(opened["run_id"])
        usage = (run.state or {}).get("usage", {})
        if run.status != "completed":
            obstacle = {name: value for name, value in facts_in(run.state).items() if name in _OBSTACLES}
            record = {"run": _as_a_client_sees_it(step.engine, run), "usage": usage, "obstacle": obstacle}
            return Note(record, data={"outcome": run.status})
        messages = transcript.closed(run)
        is_new = (at for at, each in enumerate(messages) if each.get("run_id") not in seen)
        about = {"run_id": run.id, "conversation_id": run.thread_id, "new_message_index": next(is_new, 0)}
        return Note({**history.result_of(step.engine, run), **about, "messages": messages, "usage": usage})

    seen = {message.get("run_id") for message in own.earlier}
    return await call.wait(open, take)


def _as_a_client_sees_it(engine: Engine, run: Run) -> Json:
    from outlast.api import views  # they are slow to import, and seldom needed
    from outlast.api.resolver import Services, request

    request.services = Services(engine)
    return views.whole(engine, run).model_dump(mode="json")


def _mandate_for(state: State, child: Definition) -> Mandate | None:
    """`peers` bounds what a model may choose, so code may run an agent that is not among them."""
    if not (stored := MeshFacts.of(state.facts).mandate):
        return None
    ours, theirs = StoredMandate.model_validate(stored), child.options(MeshOptions).mandate or Mandate()
    delegations = min(ours.max_delegations, theirs.max_delegations) if {*ours.peers} & {*theirs.peers} else 0
    return ours.for_peer(child.agent.name or "", theirs, delegations)


def _usage_left(options: Json) -> Json:
    """A `usage=` that is shared has used some of the limits."""
    limits, used = (
        asdict(options["usage_limits"]) if "usage_limits" in options else {},
        options.get("usage") or RunUsage(),
    )
    counts = {"request_limit": used.requests, "tool_calls_limit": used.tool_calls, "cost_limit": used.cost or 0}
    counts |= {f"{name}_limit": getattr(used, name) for name in ("input_tokens", "output_tokens", "total_tokens")}
    return limits | {name: max(0, limits[name] - count) for name, count in counts.items() if limits.get(name)}


def _start(state: State, child: Definition, mandate: Mandate | None, usage: Json, facts: Json) -> Json:
    """Only what its parent has narrowed narrows it, so that a default does not undo what its own profile says."""
    chosen = {name: value for name, value in state.limits.without_defaults().items() if name in FROM_THE_PARENT}
    cap = state.limits.max_total_tokens
    chosen |= {"read_only": state.limits.read_only, "max_total_tokens": cap and max(1, cap - state.tokens)}
    limits = limits_of(child.profile).at_most(chosen | {"usage_limits": usage})
    limits = limits.model_copy(update={"unattended": state.limits.unattended})
    facts = facts_for(DELEGATE, state.facts) | LoopFacts(budgets_above=state.budgets) | facts
    return start_of(limits, facts | (MeshFacts(mandate=mandate.stored()) if mandate else {}), state.labels)
