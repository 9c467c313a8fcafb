"""One request to the console: who it is from, what it sent, and the API as they may use it."""

import hmac
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import httpx2
from pydantic import BaseModel

from outlast import pages
from outlast.api.bodies import MAX_BODY_BYTES, read_body
from outlast.api.problems import Problem
from outlast.api.resolver import ID_IN_A_PATH, ROLES, Services
from outlast.api.routes import app
from outlast.client import Client
from outlast.client.connection import not_none
from outlast.engine.codec import CorruptHistory
from outlast.engine.keyring import DEPLOYMENT
from outlast.engine.workflow import Json
from outlast.wire import Key

Model = TypeVar("Model", bound=BaseModel)

COOKIE, SESSION_SECONDS, HOME = "outlast_session", 12 * 3600, "/console/approvals"
ROUTES: list[tuple[str, re.Pattern[str], Callable[..., Json]]] = []


def route(line: str) -> Callable[[Callable[..., Json]], Callable[..., Json]]:
    """`METHOD /path`, below `/console`. Each `*` is an id, and becomes an argument."""
    method, path = line.split()

    def register(handler: Callable[..., Json]) -> Callable[..., Json]:
        ROUTES.append((method, re.compile("/console" + path.replace("*", f"({ID_IN_A_PATH})") + "/?"), handler))
        return handler

    return register


@dataclass
class Request:
    services: Services
    event: Json
    context: Any
    api_key: str = field(default="", repr=False)
    key: Key | None = None  # its record, once it is known to be valid

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.event.get("rawQueryString", "")))

    @cached_property
    def form(self) -> dict[str, str]:
        sent = parse_qsl(read_body(self.event, MAX_BODY_BYTES).decode(errors="replace"))
        return {name: value.replace("\r\n", "\n") for name, value in sent}

    def form_int(self, name: str) -> int | None:
        if not re.fullmatch("[0-9]{0,9}", text := self.form.get(name, "")):
            raise Problem(422, "invalid_request", f"`{name}` must be a whole number.")
        return int(text) if text else None

    @cached_property
    def now(self) -> datetime:
        return self.services.engine.now()

    @property
    def url(self) -> str:
        return f"{self.event['rawPath']}?{self.event.get('rawQueryString', '')}".rstrip("?")

    @property
    def return_url(self) -> str:
        """Where a form came from. It can only be in the console."""
        return back if re.fullmatch(r"/console(/[!-~]*)?", back := self.query.get("back", "")) else HOME

    # The session is the key, sealed with the deployment's, so that revoking the key ends it.

    @cached_property
    def _cookie(self) -> str:
        return str(dict(each.strip().partition("=")[::2] for each in self.event.get("cookies", ())).get(COOKIE, ""))

    def resume_session(self) -> None:
        with suppress(ValueError, CorruptHistory):
            session = self.services.engine.codec.unseal(DEPLOYMENT, urlsafe_b64decode(self._cookie))
            until, _, api_key = session.decode().partition(" ")
            self.api_key = api_key if float(until) > self.now.timestamp() else ""

    def session_cookie(self, seconds: int) -> dict[str, str]:
        session = f"{self.now.timestamp() + seconds} {self.api_key}".encode()
        value = urlsafe_b64encode(self.services.engine.codec.seal(DEPLOYMENT, session)).decode() if seconds else ""
        secure = "; Secure" if self.event["headers"].get("x-forwarded-proto") == "https" else ""
        flags = f"Max-Age={seconds}; Path=/console; HttpOnly; SameSite=Lax{secure}"
        return {"Set-Cookie": f"{COOKIE}={value}; {flags}"}

    @property
    def csrf(self) -> str:
        return self.services.engine.codec.digest(f"csrf {self._cookie}").hex()

    def check_csrf_token(self) -> None:
        if not hmac.compare_digest(self.form.get("csrf", "").encode(), self.csrf.encode()):
            raise Problem(403, "forged_form", "This form is not from this session. Reload its page, and try again.")

    # The API

    @cached_property
    def api(self) -> Client:
        return Client("http://api", transport=httpx2.MockTransport(self._call_the_api))

    def get(self, model: type[Model], path: str, *filters: str, **params: object) -> Model:
        """One page. `filters` are passed on from this request's query."""
        asked = {name: self.query[name] for name in filters if name in self.query} | params
        return model.model_validate(self.api._request("GET", path, pauses=(), params=not_none(**asked)))

    def _call_the_api(self, request: httpx2.Request) -> httpx2.Response:
        path, _, query = request.url.raw_path.decode().partition("?")
        headers = {**request.headers, "x-api-key": self.api_key}
        event = self.event | {
            "rawPath": path,
            "rawQueryString": query,
            "queryStringParameters": dict(request.url.params),
        }
        event |= {"headers": headers, "body": request.read().decode(), "isBase64Encoded": False}
        event["requestContext"] = self.event["requestContext"] | {"http": {"method": request.method, "path": path}}
        reply = app.serve(self.services, event, self.context)
        return httpx2.Response(reply["statusCode"], headers=reply["headers"], content=reply["body"])

    # Replies

    def has_role(self, role: Any) -> bool:
        return self.key is not None and ROLES.index(self.key.role) >= ROLES.index(role)

    def render(self, template: str, status: int = 200, /, **values: object) -> Json:
        section = [*self.event["rawPath"].split("/"), ""][2]
        shared = {"key": self.key, "has_role": self.has_role, "query": self.query, "url": self.url, "section": section}
        if self.key:
            shared |= {"csrf": self.csrf, "now": self.now, "fresh_id": secrets.token_hex(16)}
        html, headers = pages.render(template, **shared, **values)
        return {"statusCode": status, "headers": headers, "body": html}


def redirect(to: str, headers: dict[str, str] | None = None) -> Json:
    return {"statusCode": 303, "headers": {"Location": to, **(headers or {})}, "body": ""}
