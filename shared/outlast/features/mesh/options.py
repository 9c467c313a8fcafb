"""One agent's authority, which binds all that it delegates to, and the other options of the mesh."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from outlast.loop.limits import Options, Positive, Seconds, Stored
from outlast.loop.names import DEFAULT_MODEL, Labels, Slug, Slugs, as_a_set

MAX_PARALLEL_CHILDREN = 16


Recheck = Literal["each_call", "until_approved"]


class Mandate(Stored):
    chain: tuple[Slug, ...] = Field(default=(), max_length=256)  # from the root to its holder
    max_depth: int = Field(default=3, ge=0, le=16)
    max_delegations: int = Field(default=16, ge=0, le=256)  # that its holder and all below may still make
    peers: Slugs = ()
    tools: Labels | None = None
    models: Labels | None = None
    read_only: bool = False
    flow_labels: Labels = ()

    def for_peer(self, name: str, theirs: "Mandate", delegations: int) -> Self:
        """What a delegate gets. `theirs` is the peer's own."""
        changes = {"chain": (*self.chain, name), "max_delegations": delegations}
        return self.model_copy(update=self._narrowed(theirs) | changes)

    def outbound(self, name: str, labels: Iterable[str]) -> Self:
        """For an agent elsewhere, which will narrow it by its own."""
        sent = self.for_peer(name, self, max(0, self.max_delegations - 1))
        return sent.model_copy(update={"flow_labels": as_a_set(labels)})

    def received_by(self, kind: str, own: "Mandate | None") -> Self:
        """The chain's last name stands for the receiver."""
        own = own or Mandate()
        changes = {
            "chain": self.chain or (kind,),
            "max_depth": min(self.max_depth, own.max_depth),
            "max_delegations": min(self.max_delegations, own.max_delegations),
            "models": _both(self.models, own.models),
            "flow_labels": as_a_set((*self.flow_labels, *own.flow_labels)),
        }
        return self.model_copy(update=self._narrowed(own) | changes)

    @property
    def is_too_deep(self) -> bool:
        return len(self.chain) - 1 > self.max_depth

    def allows_model(self, route: str | None) -> bool:
        return self.models is None or (route or DEFAULT_MODEL) in self.models

    def _narrowed(self, other: "Mandate") -> dict[str, object]:
        tools, read_only = _both(self.tools, other.tools), self.read_only or other.read_only
        return {"peers": _both(self.peers, other.peers), "tools": tools, "read_only": read_only}


class StoredMandate(Mandate, extra="allow"):
    """A later release may have stored more."""


def _both(one: tuple[str, ...] | None, other: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """None is everything."""
    if one is None or other is None:
        return other if one is None else one
    return as_a_set({*one} & {*other})


class FlowRule(Options):
    labels: Labels
    action: Literal["allow", "ask", "deny"] = "ask"
    recheck: Recheck | None = None


_PRESETS = {
    "rule_of_two": [
        {"labels": ["untrusted_input", "private_data", f"effect:{effect}"]} for effect in ("write", "external")
    ]
}


def _with_presets(rules: object) -> object:
    given = [rules] if isinstance(rules, str) else rules
    if not isinstance(given, list | tuple):
        return given
    return [each for rule in given for each in (_PRESETS.get(rule, [rule]) if isinstance(rule, str) else [rule])]


FlowRules = Annotated[tuple[FlowRule, ...], Field(max_length=64), BeforeValidator(_with_presets)]
ParallelChildren = Annotated[int, Field(ge=0), AfterValidator(lambda count: min(count, MAX_PARALLEL_CHILDREN))]


class DurablePeer(Options):
    agent_id: str = Field(pattern=r"^[^\x00-\x1f]{0,300}$")
    description: str = Field("", max_length=2000)
    reply_timeout: Seconds = 600
    answer_limit: Positive | None = None
