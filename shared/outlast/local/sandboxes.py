"""Lambda for the activity function: a process per concurrent invocation, kept warm, replaced when it dies."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any


class _Sandbox:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "outlast.local.sandbox", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )

    def kill(self) -> None:
        """With whatever its tools started."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Sandboxes:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)  # of the processes yet to start
        self._lock = threading.Lock()
        self._closed = False
        self._idle = [_Sandbox(environment)]
        self._all = set(self._idle)

    def invoke(self, event: dict[str, Any]) -> dict[str, Any] | None:
        """None when the process died."""
        with self._lock:
            if self._closed:
                return None
            sandbox = self._idle.pop() if self._idle else _Sandbox(self.environment)
            self._all.add(sandbox)
        try:
            sandbox.connection.send(event)
            response: dict[str, Any] = sandbox.connection.recv()
        except (EOFError, OSError):
            with self._lock:
                self._all.discard(sandbox)
                sandbox.kill()
            return None
        with self._lock:
            if sandbox in self._all:
                self._idle.append(sandbox)
        return response

    def kill_all(self) -> list[int]:
        """SIGKILL, and the ids of the processes. One replacement starts at once, to be warm when it is needed."""
        with self._lock:
            killed, self._all, self._idle = self._all, set(), []
            for sandbox in killed:
                sandbox.kill()
            if not self._closed:
                self._idle.append(_Sandbox(self.environment))
                self._all.update(self._idle)
        return [sandbox.process.pid for sandbox in killed]

    def close(self) -> None:
        self._closed = True
        self.kill_all()
