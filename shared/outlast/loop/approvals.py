"""The question that a call puts to a person, or to the client that is to run it."""

import re
import secrets
from typing import Any

from outlast.engine.waits import Wait
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.state import APPROVAL
from outlast.wire import Approval


def ask(
    type: str,
    step: int,
    position: int,
    call_id: str,
    tool: str,
    arguments: Json,
    schema: Any,
    metadata: Json | None = None,
) -> Outcome:
    # The model wrote the id, and the signal goes into URLs.
    signal = f"{type}:{step}:{position}:{re.sub(r'[^A-Za-z0-9_-]', '_', call_id[:64])}"
    question = {"tool": tool, "arguments": arguments, "schema": schema, "token": secrets.token_urlsafe(32)}
    return Outcome(
        "approval_requested" if type == APPROVAL else "result_requested",
        {"position": position, "signal": signal},
        question | ({"metadata": metadata} if metadata else {}),
    )


def as_approval(wait: Wait, question: Json) -> Approval:
    return Approval(
        run_id=wait.run_id,
        signal=wait.signal,
        tool=question["tool"],
        arguments=question["arguments"],
        deadline=wait.deadline,
        href=f"/v1/runs/{wait.run_id}/signals/{wait.signal}",
        metadata=question.get("metadata"),
    )


def link_path(wait: Wait, question: Json) -> str:
    # The token is in the query, which access logs leave out.
    return f"/v1/links/{wait.run_id}/{wait.signal}?token={question['token']}"
