"""Whether a delegation may go ahead, and what its child is given. Pure."""

from outlast.engine.workflow import Json
from outlast.loop.limits import Limits
from outlast.loop.mandate import Mandate, StoredMandate
from outlast.loop.state import State

_FROM_THE_PARENT = ("max_output_tokens", "max_request_bytes", "loop_guard", "approval_timeout", "unattended")
_INHERITED = ("mesh", "flow_rules", "effects", "draw", "probe", "replay")


def mandate_of(state: State) -> Mandate:
    read_only = {"read_only": True} if state.limits.read_only else {}
    return StoredMandate.model_validate(state.facts["mandate"] | read_only)


def shares(total: int, count: int) -> list[int]:
    """Even, with the odd ones going to the first."""
    return [total // count + (index < total % count) for index in range(count)]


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
    if not (peer := state.facts["peers"].get(name)):
        return "unknown_peer"
    inline = "agent_id" not in peer
    causes = {
        "cycle": name in mandate.chain,
        "depth_exceeded": len(mandate.chain) > mandate.max_depth,
        "fan_out_exhausted": mandate.max_delegations <= siblings,
        "model_forbidden": inline and not mandate.allows_model(peer.get("route") or state.facts.get("route")),
        "budget_exhausted": inline and left is not None and left <= siblings,
        "peer_unavailable": not inline and bool(state.facts.keys() & {"effects", "replay"}),  # it could not be confined
    }
    return next((verdict for verdict, holds in causes.items() if holds), None)


def start_of_child(state: State, asked: Json, tokens: int | None, delegations: int, alone: bool) -> Json:
    facts, name = state.facts, asked["peer"]
    peer = facts["peers"][name]
    mandate = mandate_of(state).for_peer(name, StoredMandate.model_validate(peer["mandate"]), delegations)
    # The peer's are only those that it declares, so its defaults do not override its parent's choices.
    inherited = Limits.model_validate(peer["limits"] | {name: getattr(state.limits, name) for name in _FROM_THE_PARENT})
    wanted = {name: peer["limits"][name] for name in peer["declared"]} | {"read_only": mandate.read_only}
    limits = inherited.at_most(wanted).at_most(peer["edge"]).at_most({"max_total_tokens": tokens})
    given = {name: facts[name] for name in _INHERITED if name in facts} | {
        "mandate": mandate.stored(),
        "route": peer.get("route") or facts.get("route"),
        "delegated": asked["request"],
        "budgets_above": state.budgets,
        "released": facts.get("released", []) if alone else [],
    }
    labels = labels_at(state, asked["position"])
    return {"limits": limits.stored(), "facts": given, "labels": labels}


def labels_at(state: State, position: int) -> list[str]:
    """The tree's, less those that only later calls of the round have brought."""
    decided = state.calls[position].facts
    so_far = {*decided.get("held", state.labels), *decided.get("labels", ()), *state.facts.get("brought", ())}
    return sorted(so_far & {*state.labels})
