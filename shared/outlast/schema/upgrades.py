"""Bring a stored state, event or payload up to this release's format. Pure; what is stored is never rewritten.

Format 1 left out each limit that was at its default. Those defaults are spelled out here, so that today's can change.
"""

from typing import Any

_USAGE_LIMITS = {"request_limit": 1000, "cost_limit": None, "count_tokens_before_request": False} | {
    f"{name}_limit": None
    for name in ("tool_calls", "input_tokens", "output_tokens", "total_tokens", "per_request_input_tokens")
}
_LIMITS = {
    "max_steps": 8,
    "approval_timeout": 3600.0,
    "max_request_bytes": 2 * 1024 * 1024,
    "model_attempts": 4,
    "read_only": False,
    "loop_guard": True,
    "unattended": False,
    "remembers": False,
    "outage_timeout": 86400.0,  # which it did not have
    **dict.fromkeys(("max_total_tokens", "max_output_tokens", "budget_tokens", "budget_usd_micros")),
}
_MANDATE = {"max_depth": 3, "max_delegations": 16, "peers": [], "tools": None, "models": None, "read_only": False}


def upgrade(stored: Any, version: int) -> Any:
    """A state, or the data of an event."""
    return _with_defaults(stored) if version < 2 else stored


def upgrade_payload(type: str, payload: dict[str, Any], version: int) -> dict[str, Any]:
    """A task may hold a mandate, and a sample's holds the limits of each draw."""
    parts = {name: payload[name] for name in ("draw", "mandate") if name in payload and type == "run_started"}
    return {**payload, **upgrade(parts, version)}


def _with_defaults(stored: Any) -> Any:
    """What is damaged is left as it is, since such a run must still open to be cancelled."""
    if isinstance(stored, list):
        return [_with_defaults(each) for each in stored]
    if not isinstance(stored, dict):
        return stored
    parts = {name: _PARTS[name](stored[name]) for name in _PARTS if isinstance(stored.get(name), dict)}
    return stored | parts | {name: _with_defaults(stored[name]) for name in ("batch", "report") if name in stored}


def _peer(peer: dict[str, Any]) -> Any:
    return {"declared": [*peer.get("limits", ())]} | _with_defaults(peer)


_PARTS: dict[str, Any] = {
    "limits": lambda limits: _LIMITS | limits | {"usage_limits": _USAGE_LIMITS | limits.get("usage_limits", {})},
    "mandate": lambda mandate: _MANDATE | mandate,
    "facts": _with_defaults,
    "draw": _with_defaults,  # in a sample's task
    "state": _with_defaults,  # in a child's report
    "children": lambda children: {name: _with_defaults(start) for name, start in children.items()},
    "peers": lambda peers: {name: _peer(peer) for name, peer in peers.items()},
}
