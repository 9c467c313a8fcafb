"""The list of named agents, and an agent's page."""

from typing import Any, get_args
from urllib.parse import urlencode

from outlast.console.approvals import with_recent_messages
from outlast.console.request import Request, redirect, route
from outlast.console.runs import live_text_of
from outlast.engine.workflow import Json
from outlast.wire import MessagePage
from outlast.wire.agents import AgentPage, AgentStatus, InboxPage

MESSAGES_SHOWN = 60


@route("GET /agents")
def list_agents(request: Request) -> Json:
    page = request.get(AgentPage, "/v1/agents", "kind", "status", "tenant", "cursor")
    return request.render("agents", page=page, kinds=request.api.kinds(), statuses=get_args(AgentStatus))


@route("GET /agents/*/*")
def show_agent(request: Request, kind: str, name: str) -> Json:
    agent, path = request.api.agent(f"{kind}/{name}", tenant=request.query.get("tenant")), f"/v1/agents/{kind}/{name}"
    return request.render(
        "agent",
        agent=agent,
        waiting=with_recent_messages(request, agent.approvals),
        messages=request.get(MessagePage, path + "/messages", "tenant", last=MESSAGES_SHOWN).messages,
        inbox=request.get(InboxPage, path + "/inbox", "tenant", limit=20).inbox,
        live=live_text_of(request, request.api.get(agent.run_id)) if agent.run_id else None,
        poll=1 if agent.status == "running" else 10,
    )


@route("POST /agents")
def send_to_any(request: Request) -> Json:
    return send(request, request.form.get("kind", ""), request.form.get("name", "").strip())


@route("POST /agents/*/*/send")
def send(request: Request, kind: str, name: str) -> Json:
    sent: dict[str, Any] = request.query | request.form
    options = {"id": sent.get("id"), "urgency": sent.get("urgency", "queue"), "tenant": sent.get("tenant")}
    receipt = request.api.send(f"{kind}/{name}", sent.get("input", ""), stream=True, **options)
    return redirect(_page_of(receipt.agent_id, sent.get("tenant")) + "#message")


@route("POST /agents/*/*/(pause|resume)")
def control(request: Request, kind: str, name: str, action: Any) -> Json:
    agent = request.api.control(f"{kind}/{name}", action, tenant=request.query.get("tenant"))
    return redirect(_page_of(agent.agent_id, agent.tenant))


def _page_of(agent_id: str, tenant: str | None) -> str:
    return f"/console/agents/{agent_id}" + (f"?{urlencode({'tenant': tenant})}" if tenant else "")
