"""API Gateway and the api function, on loopback."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, LifoQueue

from werkzeug import Request, Response

from outlast.api.problems import Problem
from outlast.api.resolver import Services
from outlast.engine.core import Engine
from outlast.local import wsgi
from outlast.local.errors import LocalError
from outlast.local.lambda_events import Context, http_event
from outlast_functions import api

MAX_REQUEST_BYTES = 10 * 1024 * 1024
MAX_CONCURRENCY = 48  # each holds a database connection


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise LocalError(f"Cannot listen on port {port}: {error}. Choose another with --port.") from None


@contextmanager
def serving(listener: socket.socket, new_engine: Callable[[], Engine]) -> Iterator[None]:
    idle: LifoQueue[Services] = LifoQueue()  # like Lambda's sandboxes, each serves one request at a time
    slots = threading.Semaphore(MAX_CONCURRENCY)

    @Request.application
    def application(request: Request) -> Response:
        body = request.stream.read(MAX_REQUEST_BYTES + 1)
        if len(body) > MAX_REQUEST_BYTES:
            refusal = Problem(413, "body_too_large", f"The body is over {MAX_REQUEST_BYTES:,} bytes.").response()
            return Response(refusal.body, 413, content_type=refusal.content_type)
        path, _, query = request.environ["RAW_URI"].partition("?")
        event = http_event(request.method, path, query, dict(request.headers), body)
        with slots:
            try:
                services = idle.get_nowait()
            except Empty:
                services = Services(new_engine())
            reply = api.handle(services, event, Context())
            idle.put(services)
        return Response(reply["body"], reply["statusCode"], reply["headers"])

    try:
        with wsgi.serving(application, listener):
            yield
    finally:
        while not idle.empty():
            idle.get().engine.database.close()
