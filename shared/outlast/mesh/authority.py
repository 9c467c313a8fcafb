"""What a run may use: its model route, its mesh, and the tools of its mandate."""

import re
from dataclasses import replace

from pydantic_ai import ToolDefinition

from outlast.bridge.requests import stop
from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.harness import definition_of, durable_peer_of
from outlast.loop.mandate import DEFAULT_MODEL, Mandate, StoredMandate
from outlast.loop.policy import Deny, Policy, Rules, Verdict
from outlast.loop.profile import limits_of
from outlast.loop.step import Proceed, Setup, Step, failure
from outlast.mesh.grants import mandate_of

_ALWAYS_ALLOWED = ("delegate", "schedule_followup", "save_progress", "load_skill")
_DENY_ALL = Rules(read_only="deny", internal="deny", write="deny", external="deny")  # for a kind that is gone
_NOT_FOR_A_DELEGATE = dict.fromkeys(("memory", "episodes", "followups", "deliver", "workspace", "sandbox"))


def join_the_mesh(step: Step, proceed: Proceed) -> list[Outcome]:
    """It may replace the definition, so it comes before any feature that reads that."""
    facts, profile = step.state.facts, step.profile
    if profile.mesh and not facts.get("mesh"):
        step.facts["mesh"] = profile.mesh
    if "delegated" in facts or "kinds_above" in step.transcript.task:  # or it runs a delegate's task again
        policies = (*_policies_above(step), *step.definition.policies)
        step.definition = replace(
            step.definition, profile=profile.model_copy(update=_NOT_FOR_A_DELEGATE), policies=policies
        )
        step.setups += [_read_the_task] * ("delegated" in facts)
    elif facts.get("op", {}).get("asker"):
        step.definition = replace(
            step.definition, profile=profile.model_copy(update={"followups": None, "deliver": None})
        )
    route = facts.get("route") or step.transcript.task.get("route") or profile.route
    if route not in (None, DEFAULT_MODEL, *step.harness.models):
        return [
            failure(
                "turn_failed" if step.is_turn else "tool_failed", "unknown_model", f"There is no model named {route!r}."
            )
        ]
    if step.is_turn and "peers" in facts and "replay" not in facts and not mandate_of(step.state).allows_model(route):
        return [Outcome("bound_reached", {"stop": "model_forbidden"})]  # an overlay has chosen it
    if route not in (None, DEFAULT_MODEL) or not step.definition.agent.model:
        step.model = step.harness.models.get(route or DEFAULT_MODEL)
    outcomes = proceed()
    if route and not facts.get("route") and outcomes[-1].type != "prepared":  # a setup may yet choose another
        step.facts["route"] = route
    return outcomes


def _policies_above(step: Step) -> list[Policy]:
    """Or an agent could get round an approval by delegating."""
    found = [definition_of(step.harness, kind) for kind in step.transcript.task.get("kinds_above", ())]
    return [policy for each in found for policy in (each.policies if each else (_DENY_ALL,))]


def _read_the_task(step: Step, setup: Setup) -> None:
    _, asked = history.event_at(step.engine, step.claim.run.parent or "", step.state.facts["delegated"])
    setup.task |= asked["for_the_child"]


def task_for_a_child(step: Step, input: str) -> Json:
    task = step.transcript.task
    inherited = {name: task[name] for name in ("session", "context", "agent", "stream", "draw") if name in task}
    return (
        inherited
        | step.for_a_child
        | {"input": input, "kinds_above": [*task.get("kinds_above", ()), step.claim.run.kind]}
    )


def keep_to_the_mandate(step: Step, proceed: Proceed) -> list[Outcome]:
    facts = step.state.facts
    wanted = step.profile.mandate or "mandate" in facts or "mandate" in step.transcript.task
    if "peers" not in facts and (wanted or facts.get("op", {}).get("asker")):
        step.setups.append(_fix_the_mandate)
    if "mandate" in facts:
        mandate = mandate_of(step.state)
        step.outbound = lambda tool: mandate.outbound(_as_a_name(tool), step.labels).without_defaults()
        if mandate.tools is not None:
            step.opening.toolbox.only, step.opening.toolbox.always = {*mandate.tools}, _ALWAYS_ALLOWED
            step.judges.append(lambda name, tool, verdict, nested: _judged(step, name, tool, verdict))
    return proceed()


def _judged(step: Step, name: str, tool: ToolDefinition | None, verdict: Verdict) -> Verdict:
    return verdict if step.opening.toolbox.allows(name) else Deny(f"`{name[:128]}` is outside this agent's mandate.")


def _as_a_name(tool: str) -> str:
    return re.sub("[^a-z0-9_-]", "_", tool.lower())[:64]


def _fix_the_mandate(step: Step, setup: Setup) -> None:
    facts, profile, task = step.state.facts, step.profile, step.transcript.task | setup.task
    if "mandate" in facts:  # from its parent, which has made the checks
        mandate = mandate_of(step.state)
    else:
        inbound = StoredMandate.model_validate(task["mandate"]) if "mandate" in task else profile.mandate or Mandate()
        mandate = inbound.received_by(step.claim.run.kind, profile.mandate)
        if mandate.is_too_deep:
            raise stop("depth_exceeded")
        if not mandate.allows_model(task.get("route") or profile.route):
            raise stop("model_forbidden")
    step.new_labels |= {*mandate.flow_labels}
    setup.limits = setup.limits.at_most({"read_only": mandate.read_only})
    roster = {name: entry for name in mandate.peers if (entry := _look_up(step, name))}
    setup.task["peers"] = {name: entry.pop("description") for name, entry in roster.items()}
    held = mandate.model_copy(update={"flow_labels": ()})
    step.facts |= {"mandate": held.stored(), "peers": roster}


def _look_up(step: Step, name: str) -> Json | None:
    if peer := durable_peer_of(step.harness, name):
        return peer.model_dump()
    definition = definition_of(step.harness, name)
    if not definition or definition.profile.tenant not in (None, step.claim.run.tenant):
        return None
    theirs, edge = definition.profile, step.profile.peer_bounds.get(name)
    return {
        "description": definition.agent.description or "",
        "mandate": (theirs.mandate or Mandate()).stored(),
        "limits": limits_of(theirs).stored(),
        "declared": [*limits_of(theirs).without_defaults()],
        "edge": edge.model_dump(mode="json", exclude_unset=True) if edge else {},
        "route": theirs.route,
        "answer_limit": theirs.answer_limit,
    }
