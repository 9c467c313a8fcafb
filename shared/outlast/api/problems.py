"""Replies, and errors as RFC 9457 problems."""

from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any, TypeAlias

from aws_lambda_powertools.event_handler import Response
from pydantic import BaseModel

from outlast.text import by_field
from outlast.wire import ProblemDetails

MAX_DETAIL_CHARS = 1000

Reply: TypeAlias = Response[Any]


class Problem(Exception):
    def __init__(self, status: int, code: str, detail: str, retry_after: int | None = None) -> None:
        super().__init__(code)
        self.status, self.code, self.retry_after = status, code, retry_after
        self.detail = detail[:MAX_DETAIL_CHARS].encode(errors="replace").decode()

    def response(self) -> Reply:
        body = ProblemDetails(
            title=HTTPStatus(self.status).phrase, status=self.status, code=self.code, detail=self.detail
        )
        retry = {"Retry-After": str(self.retry_after or 2)}
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: retry, 503: retry}.get(self.status)
        return Response(self.status, "application/problem+json", body.model_dump_json(), headers)


def reply(body: BaseModel, status: int = 200) -> Reply:
    return Response(status, "application/json", body.model_dump_json(), {"Cache-Control": "no-store"})


def invalid(errors: Iterable[Mapping[str, Any]]) -> Problem:
    return Problem(422, "invalid_request", by_field(errors))
