"""What a run may use: its mesh, and the models and tools of its mandate."""

import re

from outlast.bridge.requests import stop
from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.agents import AgentFacts
from outlast.features.mesh import MeshFacts, MeshOptions, MeshTask
from outlast.features.mesh.grants import mandate_of
from outlast.features.mesh.options import Mandate, StoredMandate
from outlast.features.refine import RefineFacts
from outlast.harness import definition_of, durable_peer_of
from outlast.loop.hooks import JudgedCall, Offered, Prepared, Resolved, StepHooks
from outlast.loop.policy import Deny, Rules, Verdict
from outlast.loop.profile import limits_of
from outlast.loop.step import Step
from outlast.loop.stored import DELEGATE, PEER

_DENY_ALL = Rules(read_only="deny", internal="deny", write="deny", external="deny")  # for a kind that is gone


class KeepToTheMandate(StepHooks):
    def inherited_task(self, step: Step) -> Json | None:
        if not (request := MeshFacts.of(step.facts).delegated):
            return None
        return dict(history.event_at(step.engine, step.claim.run.parent or "", request)[1]["for_the_child"])

    def resolve(self, step: Step) -> Resolved | None:
        mesh, kinds_above = step.options(MeshOptions).mesh, MeshTask.of(step.task).kinds_above
        joins = MeshFacts(mesh=mesh) if mesh and not MeshFacts.of(step.facts).mesh else MeshFacts()
        if kinds_above:  # it is a delegate, or runs a delegate's task again. Delegating must not get round an approval.
            found = [definition_of(step.harness, kind) for kind in kinds_above]
            policies = [policy for each in found for policy in (each.policies if each else (_DENY_ALL,))]
            return Resolved(facts=joins, heirs=[DELEGATE], policies=policies)
        if AgentFacts.of(step.facts).answers_a_peer:
            return Resolved(facts=joins, heirs=[PEER])
        return Resolved(facts=joins) if joins else None

    def prepare(self, step: Step) -> Prepared | None:
        facts, task, own = MeshFacts.of(step.facts), MeshTask.of(step.task), step.options(MeshOptions).mandate
        wanted = own or facts.mandate or task.mandate is not None or AgentFacts.of(step.facts).answers_a_peer
        if "peers" in facts or not wanted:
            return None
        if facts.mandate:  # from its parent, which has made the checks
            mandate = mandate_of(step.state)
        else:
            inbound = (own or Mandate()) if task.mandate is None else StoredMandate.model_validate(task.mandate)
            mandate = inbound.received_by(step.claim.run.kind, own)
            if mandate.is_too_deep:
                raise stop("depth_exceeded")
            if not mandate.allows_model(step.task.route or step.profile.route):
                raise stop("model_forbidden")
        roster = {name: entry for name in mandate.peers if (entry := _look_up(step, name))}
        return Prepared(
            task=MeshTask(peers={name: entry.pop("description") for name, entry in roster.items()}),
            facts=MeshFacts(mandate=mandate.model_copy(update={"flow_labels": ()}).stored(), peers=roster),
            labels=mandate.flow_labels,
            narrowings=[{"read_only": mandate.read_only}],
        )

    def offer(self, step: Step) -> Offered | None:
        if not MeshFacts.of(step.facts).mandate:
            return None
        mandate, info = mandate_of(step.state), {}
        if not step.is_turn:
            caller = step.transcript.round.calls[step.position].tool if step.transcript.round else "function"
            name = re.sub("[^a-z0-9_-]", "_", caller.lower())[:64]
            info["mandate"] = mandate.outbound(name, step.labels).without_defaults()
        return Offered(allowed_tools=None if mandate.tools is None else {*mandate.tools}, call_info=info)

    def instead(self, step: Step) -> list[Outcome] | None:
        """An overlay may have chosen a model since the mandate was fixed."""
        is_bound = step.is_turn and MeshFacts.of(step.facts).mandate and not RefineFacts.of(step.facts).replay
        forbidden = is_bound and not mandate_of(step.state).allows_model(step.route)
        return [Outcome("bound_reached", {"stop": "model_forbidden"})] if forbidden else None

    def judge(self, step: Step, call: JudgedCall) -> Verdict | None:
        allowed = step.opening.toolbox.allows(call.name)
        return None if allowed else Deny(f"`{call.name[:128]}` is outside this agent's mandate.")


def _look_up(step: Step, name: str) -> Json | None:
    if peer := durable_peer_of(step.harness, name):
        return peer.model_dump()
    definition = definition_of(step.harness, name)
    if not definition or definition.profile.tenant not in (None, step.claim.run.tenant):
        return None
    theirs, limits = definition.options(MeshOptions), limits_of(definition.profile)
    edge = step.options(MeshOptions).peer_bounds.get(name)
    return {
        "description": definition.agent.description or "",
        "mandate": (theirs.mandate or Mandate()).stored(),
        "limits": limits.stored(),
        "declared": [*limits.without_defaults()],
        "edge": edge.model_dump(mode="json", exclude_unset=True) if edge else {},
        "route": definition.profile.route,
        "answer_limit": theirs.answer_limit,
    }
