"""The list of named agents, and an agent's page."""

from typing import Any, get_args
from urllib.parse import urlencode

from outlast.console.approvals import with_what_came_before
from outlast.console.runs import live_text_of
from outlast.console.visit import Visit, redirect, route
from outlast.engine.workflow import Json
from outlast.wire import MessagePage
from outlast.wire.agents import AgentPage, AgentStatus, InboxPage

MESSAGES_SHOWN = 60


@route("GET /agents")
def list_agents(visit: Visit) -> Json:
    page = visit.get(AgentPage, "/v1/agents", "kind", "status", "tenant", "cursor")
    return visit.show("agents", page=page, kinds=visit.api.kinds(), statuses=get_args(AgentStatus))


@route("GET /agents/*/*")
def show_agent(visit: Visit, kind: str, name: str) -> Json:
    agent, path = visit.api.agent(f"{kind}/{name}", tenant=visit.query.get("tenant")), f"/v1/agents/{kind}/{name}"
    return visit.show(
        "agent",
        agent=agent,
        waiting=with_what_came_before(visit, agent.approvals),
        messages=visit.get(MessagePage, path + "/messages", "tenant", last=MESSAGES_SHOWN).messages,
        inbox=visit.get(InboxPage, path + "/inbox", "tenant", limit=20).inbox,
        live=agent.run_id and live_text_of(visit, visit.api.get(agent.run_id)),
        poll=1 if agent.status == "running" else 10,
    )


@route("POST /agents")
def send_to_any(visit: Visit) -> Json:
    return send(visit, visit.form.get("kind", ""), visit.form.get("name", "").strip())


@route("POST /agents/*/*/send")
def send(visit: Visit, kind: str, name: str) -> Json:
    sent: dict[str, Any] = visit.query | visit.form
    options = {"id": sent.get("id"), "urgency": sent.get("urgency", "queue"), "tenant": sent.get("tenant")}
    receipt = visit.api.send(f"{kind}/{name}", sent.get("input", ""), stream=True, **options)
    return redirect(_page_of(receipt.agent_id, sent.get("tenant")) + "#message")


@route("POST /agents/*/*/(pause|resume)")
def control(visit: Visit, kind: str, name: str, action: Any) -> Json:
    agent = visit.api.control(f"{kind}/{name}", action, tenant=visit.query.get("tenant"))
    return redirect(_page_of(agent.agent_id, agent.tenant))


def _page_of(agent_id: str, tenant: str | None) -> str:
    return f"/console/agents/{agent_id}" + (f"?{urlencode({'tenant': tenant})}" if tenant else "")
