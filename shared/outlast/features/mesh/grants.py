"""Whether a delegation may go ahead, and what its child is given. Pure."""

from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.mesh import MeshFacts
from outlast.features.mesh.options import Mandate, StoredMandate
from outlast.features.refine import RefineFacts
from outlast.loop.feature import facts_for
from outlast.loop.limits import FROM_THE_PARENT, Limits
from outlast.loop.state import State, start_of
from outlast.loop.stored import DELEGATE, LoopFacts


def mandate_of(state: State) -> Mandate:
    read_only = {"read_only": True} if state.limits.read_only else {}
    return StoredMandate.model_validate((MeshFacts.of(state.facts).mandate or {}) | read_only)


def tokens_left(state: State) -> int | None:
    cap = state.limits.max_total_tokens
    return None if cap is None else cap - state.tokens


def refusal(state: State, name: str | None, siblings: int) -> str | None:
    """`siblings` of its batch have already been let through, and each needs a delegation and a token."""
    mandate, left = mandate_of(state), tokens_left(state)
    if name is None:
        return "invalid_arguments"
    if name not in mandate.peers:
        return "not_permitted"
    if not (peer := MeshFacts.of(state.facts).peers.get(name)):
        return "unknown_peer"
    inline = "agent_id" not in peer
    is_confined = JobFacts.of(state.facts).effects is not None or RefineFacts.of(state.facts).replay
    causes = {
        "cycle": name in mandate.chain,
        "depth_exceeded": len(mandate.chain) > mandate.max_depth,
        "fan_out_exhausted": mandate.max_delegations <= siblings,
        "model_forbidden": inline and not mandate.allows_model(peer.get("route") or LoopFacts.of(state.facts).route),
        "budget_exhausted": inline and left is not None and left <= siblings,
        "peer_unavailable": not inline and is_confined,  # and a named agent could not be
    }
    return next((verdict for verdict, holds in causes.items() if holds), None)


def start_of_child(state: State, asked: Json, tokens: int | None, delegations: int, alone: bool) -> Json:
    facts, name = MeshFacts.of(state.facts), asked["peer"]
    peer = facts.peers[name]
    mandate = mandate_of(state).for_peer(name, StoredMandate.model_validate(peer["mandate"]), delegations)
    # The peer's are only those that it declares, so its defaults do not override its parent's choices.
    inherited = Limits.model_validate(peer["limits"] | {name: getattr(state.limits, name) for name in FROM_THE_PARENT})
    wanted = {name: peer["limits"][name] for name in peer["declared"]} | {"read_only": mandate.read_only}
    limits = inherited.at_most(wanted).at_most(peer["edge"]).at_most({"max_total_tokens": tokens})
    given = facts_for(DELEGATE, facts)
    given |= MeshFacts(mandate=mandate.stored(), delegated=asked["request"], released=facts.released if alone else [])
    given |= LoopFacts(route=peer.get("route") or LoopFacts.of(facts).route, budgets_above=state.budgets)
    return start_of(limits, given, labels_at(state, asked["position"]))


def labels_at(state: State, position: int) -> list[str]:
    """The tree's, less those that only later calls of the round have brought."""
    decided = state.calls[position].facts
    so_far = {*decided.get("held", state.labels), *decided.get("labels", ()), *MeshFacts.of(state.facts).brought}
    return sorted(so_far & {*state.labels})
