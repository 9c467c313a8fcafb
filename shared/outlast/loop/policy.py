"""Which tool calls run, which wait for a person, and which are refused."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

Effect: TypeAlias = Literal["read_only", "internal", "write", "external"]
Rule: TypeAlias = Literal["allow", "ask", "deny"]
EFFECTS: tuple[Effect, ...] = get_args(Effect)
RULES: tuple[Rule, ...] = get_args(Rule)


@dataclass(frozen=True)
class Deny:
    """A policy's refusal, with the reason that the model will read."""

    reason: str


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """What a policy is asked about. The model wrote `arguments`; they fit the tool's schema."""

    tool: str
    arguments: dict[str, Any]
    effect: Effect
    metadata: Mapping[str, Any]
    run_id: str
    tenant: str | None
    session: str | None
    step: int
    usage: Mapping[str, int]


UNDECIDED = Deny("The policy did not decide within `policy_timeout`.")

Verdict: TypeAlias = Literal["allow", "ask"] | Deny
Policy: TypeAlias = Callable[[ToolCall], Rule | Deny | Awaitable[Rule | Deny]]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A policy with one rule per effect. A rule in `tools` outranks the one for that tool's effect."""

    read_only: Rule = "allow"
    internal: Rule = "allow"
    write: Rule = "allow"
    external: Rule = "allow"
    tools: Mapping[str, Rule] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, rule in [*((effect, getattr(self, effect)) for effect in EFFECTS), *self.tools.items()]:
            if rule not in RULES:
                raise ValueError(f"The rule for {name!r} is {rule!r}; it must be 'allow', 'ask' or 'deny'.")

    def __call__(self, call: ToolCall) -> Rule:
        return self.tools.get(call.tool) or getattr(self, call.effect)


def strictest(answers: Sequence[object], tool: str) -> Verdict:
    """Deny beats ask, which beats allow. An answer that is none of them denies."""
    for answer in answers:
        if isinstance(answer, Deny):
            return answer
        if answer not in ("allow", "ask"):
            problem = "does not allow" if answer == "deny" else "gave no valid answer about"
            return Deny(f"The policy {problem} `{tool}`.")
    return "ask" if "ask" in answers else "allow"
