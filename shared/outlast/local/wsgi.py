"""Serve a WSGI application on loopback, from a thread."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from wsgiref.types import WSGIApplication

from werkzeug.serving import make_server


@contextmanager
def serving(application: WSGIApplication, listener: socket.socket | None = None) -> Iterator[str]:
    """Yields its URL. Without a listener it takes a free port."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its access log would hold links' tokens
    server = make_server("127.0.0.1", 0, application, threaded=True, fd=listener.fileno() if listener else None)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
