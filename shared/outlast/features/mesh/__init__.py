"""Agents that hand work to each other: delegation, mandates, flow rules, durable peers and mesh budgets."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from outlast.engine.workflow import Json
from outlast.features.mesh.options import FlowRules, Mandate, ParallelChildren, Recheck
from outlast.loop.feature import Feature
from outlast.loop.limits import Bounds, Options, Positive
from outlast.loop.names import Slug
from outlast.loop.profile import Switch
from outlast.loop.stored import AGENT_RUNS, DELEGATE, FORK, HELPER, NOBODY, OWN, PEER, REPEAT, RERUN, View

if TYPE_CHECKING:
    from outlast.loop.manifest import Kind


class MeshOptions(Options):
    mandate: Annotated[Mandate | None, Switch] = None
    peer_bounds: dict[Slug, Bounds] = {}
    parallel_children: ParallelChildren = 0
    answer_limit: Positive | None = None
    flow_rules: FlowRules = ()
    recheck: Recheck = "each_call"
    mesh: Slug | None = None


class MeshFacts(View):
    mesh: Annotated[str | None, FORK | DELEGATE | RERUN | HELPER] = None
    mandate: Annotated[Json | None, RERUN] = (
        None  # a delegate, a peer and a fork each get one that is narrowed for them
    )
    peers: Annotated[Mapping[str, Json], RERUN] = {}  # as they were deployed when it began
    flow_rules: Annotated[Sequence[Json], FORK | DELEGATE | PEER | RERUN] = ()
    released: Annotated[Sequence[str], NOBODY] = ()  # the rules that ask only once, and have
    brought: Annotated[Sequence[str], NOBODY] = ()  # the labels that have come since the turn judged its calls
    delegated: Annotated[int | None, NOBODY] = None  # the event of its parent's that holds its task
    batch: Annotated[Sequence[Json], OWN, NOBODY] = ()  # the delegations in flight
    children: Annotated[int, NOBODY] = 0
    delegations: Annotated[Sequence[Json], OWN, NOBODY] = ()  # that have ended, in its whole tree


class MeshTask(View):
    mandate: Annotated[Json | None, FORK | REPEAT] = None  # as it was sent
    parallel_children: Annotated[int | None, FORK | REPEAT] = None
    peers: Annotated[Mapping[str, str] | None, RERUN] = None  # their descriptions, once its mandate is fixed
    kinds_above: Annotated[Sequence[str], FORK | RERUN] = ()
    flow_rules: Annotated[Sequence[Json], FORK | RERUN] = ()  # of an agent that asked it in format 1


def meshes_in(kinds: Mapping[str, "Kind"]) -> dict[str, list[str]]:
    """The kinds in each."""
    mesh_of = {name: kind.options(MeshOptions).mesh for name, kind in kinds.items()}
    names = sorted({mesh for mesh in mesh_of.values() if mesh})
    return {mesh: [kind for kind in kinds if mesh_of[kind] == mesh] for mesh in names}


def _check(options: MeshOptions) -> None:
    if options.mandate and options.mandate.chain:
        raise ValueError("a profile's mandate is a root's, so it has no `chain`")


FEATURE = Feature(
    __name__,
    passes_on=AGENT_RUNS,
    after=["jobs"],  # that a draw may not call a tool at all says more than a flow rule
    options=MeshOptions,
    check=_check,
    publish=lambda options: {name: getattr(options, name) for name in ("mandate", "mesh", "parallel_children")},
    facts=MeshFacts,
    task=MeshTask,
    event_fields=["op", "peer", "verdict"],
    step=[".authority:KeepToTheMandate", ".delegation:OfferDelegation", ".flow_rules:ApplyFlowRules"],
    flow=[".flow:with_delegation"],
    suspended=[".flow:is_suspended"],
    activities={"ask_peer": ".peers:ask_peer"},
    api=[".routes", ".runs_api:MeshApi"],
)
