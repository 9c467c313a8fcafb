"""The question that a call puts to a person, or to the client that is to run it."""

import re
import secrets
from typing import Any

from outlast.engine.waits import Wait
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.policy import Question, unmet
from outlast.loop.state import APPROVAL, RESULT
from outlast.wire import Approval


def ask(
    person: Question | None,  # None asks the client for a result
    step: int,
    position: int,
    call_id: str,
    tool: str,
    arguments: Json,
    schema: Any,
    metadata: Json | None = None,
    is_client_tool: bool = False,
) -> Outcome:
    # The model wrote the id, and the signal goes into URLs.
    signal = f"{APPROVAL if person else RESULT}:{step}:{position}:{re.sub(r'[^A-Za-z0-9_-]', '_', call_id[:64])}"
    data, terms = {"position": position, "signal": signal}, person.terms if person else {}
    if timeout := terms.pop("timeout", None):
        data["timeout"] = timeout
    if unmet(terms, {}):
        data["restricted"] = True
    question = {"tool": tool, "arguments": arguments, "schema": schema, "token": secrets.token_urlsafe(32)}
    question |= {"tool_call_id": call_id, "position": position, **terms, **({"metadata": metadata} if metadata else {})}
    question |= {"is_client_tool": True} if is_client_tool else {}
    return Outcome("approval_requested" if person else "result_requested", data, question)


def as_approval(wait: Wait, question: Json) -> Approval:
    href = f"/v1/runs/{wait.run_id}/signals/{wait.signal}"
    where = {"run_id": wait.run_id, "signal": wait.signal, "deadline": wait.deadline, "href": href}
    return Approval.model_validate(question | where)


def link_path(wait: Wait, question: Json) -> str:
    # The token is in the query, which access logs leave out.
    return f"/v1/links/{wait.run_id}/{wait.signal}?token={question['token']}"
