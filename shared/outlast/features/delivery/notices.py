"""Which events others are told of. Each notice is a delivery, which starts in its event's commit. Pure."""

from collections.abc import Iterator

from outlast.engine.workflow import Event, Json, StartChild
from outlast.features.agents import AgentFacts
from outlast.features.delivery.flow import DELIVERY
from outlast.features.durable import CALLBACK
from outlast.loop.audience import APPROVAL_REQUESTED, Audience
from outlast.loop.state import APPROVAL, RESULT
from outlast.loop.stored import facts_in

_TYPE_OF_WAIT = {APPROVAL: APPROVAL_REQUESTED, RESULT: "result.requested", CALLBACK: "result.requested"}


def notices(audience: Audience, parent: str | None, state: Json, event: Event) -> Iterator[StartChild]:
    if not (type := _type_of(parent, state, event)):
        return
    # A run posts its own approvals to the webhook, which it stops trying once they are decided.
    wanted = {"webhook": type in audience.webhook_events and type != APPROVAL_REQUESTED, "bus": audience.event_bus}
    for to in (to for to, is_wanted in wanted.items() if is_wanted):
        data = {"notice": type, "to": to, "event": event.sequence}
        yield StartChild(f"n{event.sequence}{to}", DELIVERY.name, data, detached=True)


def _type_of(parent: str | None, state: Json, event: Event) -> str | None:
    match event.type:
        case "wait_opened":
            return _TYPE_OF_WAIT.get(event.data["signal"].partition(":")[0])
        case "parked":
            return "agent.parked"
        case "run_ended" if not parent or AgentFacts.of(facts_in(state)).op:  # any other child answers to its parent
            return f"run.{event.data['status']}"
    return None
