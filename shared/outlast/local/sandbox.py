"""The process in which the activity function runs under `outlast dev`."""

import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from outlast.local.lambda_events import Context
from outlast.logs import tracebacks
from outlast_functions import activity


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    events: SimpleQueue[dict[str, Any]] = SimpleQueue()

    def receive() -> None:
        try:
            while True:
                events.put(parent.recv())
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)  # the parent is gone, so end what our tools started too

    threading.Thread(target=receive, daemon=True).start()
    tracebacks.addHandler(logging.StreamHandler())
    activity.worker()
    while True:
        parent.send(activity.handler(events.get(), Context()))


if __name__ == "__main__":
    main()
