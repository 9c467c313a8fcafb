"""Which tool calls run, which wait for a person, and which are refused."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeAlias, get_args

from outlast.loop.limits import YEAR_SECONDS
from outlast.loop.names import PLAIN

Effect: TypeAlias = Literal["read_only", "internal", "write", "external"]
Rule: TypeAlias = Literal["allow", "ask", "deny"]
EFFECTS: tuple[Effect, ...] = get_args(Effect)
RULES: tuple[Rule, ...] = get_args(Rule)
MAX_REASON_CHARS = 2000


@dataclass(frozen=True)
class Deny:
    """A policy's refusal, with the reason that the model will read."""

    reason: str


@dataclass(frozen=True)
class Ask:
    """A policy's request for approval, with the reason that the approver will read.

    Only a key in `group` may decide, and with `not_starter`, not the key that started the run.
    `timeout` replaces the run's `approval_timeout` for this call.
    """

    reason: str
    group: str | None = None
    timeout: float | timedelta | None = None
    not_starter: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError("`reason` must be text.")
        if self.group is not None and not re.fullmatch(PLAIN, self.group):
            raise ValueError("A group's name is 1 to 128 of letters, digits and `._:@+-`.")
        if self.timeout is not None and not 0 < _seconds(self.timeout) <= YEAR_SECONDS:
            raise ValueError("`timeout` must be more than 0 seconds, and a year at most.")


@dataclass(frozen=True)
class Question:
    """The verdict that a person must decide, on the terms of all who asked."""

    asks: Sequence[Ask] = ()

    @property
    def terms(self) -> dict[str, Any]:
        """Those that are set."""
        timeouts = [math.ceil(_seconds(ask.timeout)) for ask in self.asks if ask.timeout]
        terms = {
            "reason": "\n".join(dict.fromkeys(ask.reason for ask in self.asks if ask.reason))[:MAX_REASON_CHARS],
            "groups": sorted({ask.group for ask in self.asks if ask.group}),
            "not_starter": any(ask.not_starter for ask in self.asks),
            "timeout": min(timeouts, default=None),
        }
        return {name: value for name, value in terms.items() if value}


def unmet(terms: Mapping[str, Any], decider: Mapping[str, Any]) -> str | None:
    """Who must decide, if this decider may not. A link has no key, so nothing is known of it."""
    if missing := sorted({*terms.get("groups", ())} - {*decider.get("groups", ())}):
        return f"a key in the group {' and '.join(missing)}"
    if terms.get("not_starter") and decider.get("is_starter", True):
        return "a key other than the one that started the run"
    return None


def _seconds(time: float | timedelta) -> float:
    return time.total_seconds() if isinstance(time, timedelta) else time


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

Verdict: TypeAlias = Literal["allow"] | Question | Deny
Policy: TypeAlias = Callable[[ToolCall], Rule | Ask | Deny | Awaitable[Rule | Ask | Deny]]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A policy with one rule per effect. A rule in `tools` outranks the one for that tool's effect."""

    read_only: Rule | Ask = "allow"
    internal: Rule | Ask = "allow"
    write: Rule | Ask = "allow"
    external: Rule | Ask = "allow"
    tools: Mapping[str, Rule | Ask] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, rule in [*((effect, getattr(self, effect)) for effect in EFFECTS), *self.tools.items()]:
            if rule not in RULES and not isinstance(rule, Ask):
                raise ValueError(
                    f"The rule for {name!r} is {rule!r}; it must be 'allow', 'ask' or 'deny', or an `Ask`."
                )

    def __call__(self, call: ToolCall) -> Rule | Ask:
        return self.tools.get(call.tool) or getattr(self, call.effect)


def strictest(answers: Sequence[object], tool: str) -> Verdict:
    """Deny beats ask, which beats allow. An answer that is none of them denies."""
    asks: list[Ask] = []
    for answer in answers:
        if isinstance(answer, Deny):
            return answer
        if isinstance(answer, Ask | Question):
            asks += [answer] if isinstance(answer, Ask) else answer.asks
        elif answer not in ("allow", "ask"):
            problem = "does not allow" if answer == "deny" else "gave no valid answer about"
            return Deny(f"The policy {problem} `{tool}`.")
    return "allow" if all(answer == "allow" for answer in answers) else Question((*asks,))
