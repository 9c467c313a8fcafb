"""Events and contexts in the shapes that AWS sends."""

import base64
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qs

from aws_lambda_powertools.utilities.typing import LambdaContext

TIMEOUT_SECONDS = 900


class Context(LambdaContext):
    def __init__(self) -> None:
        self._aws_request_id = str(uuid.uuid4())
        self._deadline = time.monotonic() + TIMEOUT_SECONDS

    def get_remaining_time_in_millis(self) -> int:  # type: ignore[override]
        return int((self._deadline - time.monotonic()) * 1000)


def http_event(method: str, path: str, query: str, headers: Mapping[str, str], body: bytes) -> dict[str, Any]:
    """API Gateway's HTTP API, payload format 2.0."""
    event: dict[str, Any] = {
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": path,
        "rawQueryString": query,
        "headers": {name.lower(): value for name, value in headers.items()},
        "requestContext": {
            "http": {"method": method, "path": path, "protocol": "HTTP/1.1", "sourceIp": "127.0.0.1"},
            "requestId": str(uuid.uuid4()),
            "routeKey": "$default",
            "stage": "$default",
        },
        "isBase64Encoded": bool(body),
    }
    if cookies := event["headers"].pop("cookie", None):
        event["cookies"] = cookies.split("; ")
    if query:
        parameters = parse_qs(query, keep_blank_values=True)
        event["queryStringParameters"] = {name: ",".join(values) for name, values in parameters.items()}
    if body:
        event["body"] = base64.b64encode(body).decode()
    return event


def sqs_event(bodies: Iterable[str]) -> dict[str, Any]:
    """Each message's id is its index."""
    records = [
        {"messageId": str(index), "body": body, "attributes": {}, "messageAttributes": {}, "eventSource": "aws:sqs"}
        for index, body in enumerate(bodies)
    ]
    return {"Records": records}
