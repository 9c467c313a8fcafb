"""A deploy in progress: the release's functions in a subprocess and today's in this one, on one database."""

import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing import Pipe
from pathlib import Path
from unittest.mock import patch

import httpx2
import pytest

from outlast import ApiError, Client
from outlast.engine.database import Database
from outlast.local.clock import StoppedClock
from outlast.local.in_process import URL, Deployment
from outlast.local.lambda_events import http_event, sqs_event
from outlast.local.memory import MemoryCloud
from outlast_functions import sweeper
from tests.promises.overlap_app import build

RELEASE = "3870347"
HERE = Path(__file__).parent
OLD, NEW = "the release", "today's code"
PATIENCE_SECONDS = 120


class ReleaseRaised(Exception):
    pass


@contextmanager
def released_functions(folder):
    """Yields `call(host, function, *arguments)`. Meanwhile `host` serves what the function calls back for."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "shared", "functions"], cwd=HERE.parents[1], capture_output=True
    )
    if archive.returncode:
        pytest.fail(
            f"These tests run the released commit {RELEASE}, which this checkout lacks. "
            f"Fetch its history with `git fetch --unshallow`. {archive.stderr.decode()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def call(host, function, *arguments):
        ours.send((function, arguments))
        while True:
            assert ours.poll(PATIENCE_SECONDS), f"the release's {function} hangs"
            what, value = ours.recv()
            if what == "returned":
                return value
            if what == "raised":
                raise ReleaseRaised(value)
            name, given, options = value
            ours.send(getattr(host, name)(*given, **options))

    ours, theirs = Pipe()
    command = [sys.executable, HERE / "released.py", str(theirs.fileno())]
    env = os.environ | {"PYTHONPATH": f"{folder}/shared:{folder}/functions"}
    with ours, subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            assert Path(call(None, "source")).is_relative_to(folder), "it has imported today's code"
            yield call
        finally:
            process.kill()


class Overlap(MemoryCloud):
    """It begins as a deployment of the release. `old` and `new` are clients of each api."""

    def __init__(self, call, url, *, chain):
        super().__init__(lambda: self.clock.now)
        self.call, self.url, self.chain = call, url, chain
        self.steps, self.during, self.today = [], {}, None
        self.failed = []  # the messages that the release gave back to their queue
        call(self, "deploy", url, key := "olk_released")
        self.database = Database(lambda: url)
        self.clock = StoppedClock(self.database)
        self.old = self._client(key, self._released_api)

    def deploy(self, **support):
        """Migrate, and publish today's manifest. The release's functions can still be invoked."""
        with (
            patch("outlast.local.in_process.StoppedClock", return_value=self.clock),
            patch("outlast.local.in_process.MemoryCloud", return_value=self),
        ):
            self.today = Deployment(build(self.did, **support), self.url, chain=self.chain)
        self.old = self._client(self.today.api_key, self._released_api)
        self.new = self._client(self.today.api_key, self.today.transport.handle_request)

    def close(self):
        self.call(self, "remove")
        self.database.close()
        if self.today:
            self.today.close()

    def did(self, step):
        self.steps.append(step)
        self.during.pop(step, lambda: None)()

    def step(self, *releases, only=""):
        """Give each message that is due, for a run whose id ends in `only`, to each of `releases` in turn."""
        due = list(iter(self.receive, None))
        chosen = [message for message in due if f'{only}","task"' in message.body]
        for message in due:
            if message not in chosen:
                self.hold(message, self.clock.now)
        for message in chosen:
            for release in releases:
                self._deliver(release, message)
        return bool(chosen)

    def drain(self, *releases, only=""):
        while self.step(*releases, only=only):
            pass

    def sweep(self, release):
        return self.call(self, "sweeper") if release == OLD else sweeper.handle(self.today._engine)

    def advance(self, minutes, *releases):
        for _ in range(minutes):
            self.clock.set(self.clock.now + timedelta(minutes=1))
            self.sweep(releases[0])
            self.drain(*releases)

    def _deliver(self, release, message):
        if release == NEW:
            self.today._deliver(message)
            return
        event = sqs_event([message.body])
        function = ("workflow", event) if message.queue == "workflow" else ("worker", event, self.chain)
        if self.call(self, *function)["batchItemFailures"]:
            self.failed.append(message)

    def _released_api(self, request):
        path, _, query = request.url.raw_path.decode().partition("?")
        reply = self.call(self, "api", http_event(request.method, path, query, request.headers, request.read()))
        return httpx2.Response(reply["statusCode"], headers=reply["headers"], content=reply["body"])

    @staticmethod
    def _client(key, serve):
        return Client(URL, key, transport=without_retries(serve))


def without_retries(serve):
    """A transport that raises a 503 at once, where the client would sleep and try again."""

    def handle(request):
        if (reply := serve(request)).status_code == 503:
            raise ApiError(503, reply.json()["code"], reply.json()["detail"])
        return reply

    return httpx2.MockTransport(handle)
