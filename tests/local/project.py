"""A user's project folder, and real `outlast` processes started from it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from outlast import Client

OUTLAST = str(Path(sys.executable).with_name("outlast"))
PATIENCE = 90


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def error_line(done):
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


class Project:
    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("journaling_app.py"), folder / "app.py")

    def outlast(self, *arguments, input="", **variables):
        return subprocess.run(
            [OUTLAST, *arguments],
            input=input,
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    @contextmanager
    def dev(self, *options, **variables):
        log = self.folder / "dev.log"
        with log.open("w") as output:
            process = psutil.Popen(
                [OUTLAST, "dev", "app:harness", "--port=0", *options],
                cwd=self.folder,
                env=os.environ | {"OUTLAST_LEASE_SECONDS": "2"} | variables,
                stdout=output,
                stderr=output,
            )
        try:
            until(lambda: process.poll() is not None or re.search(r"export .*\n\n", log.read_text()))
            assert process.poll() is None, log.read_text()
            dev = Dev(self, process, log, variables)
            with dev.client:
                yield dev
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait(PATIENCE)

    def hold(self, tag, what):
        (self.folder / f"{tag}.{what}.hold").touch()

    def release(self, tag, what):
        (self.folder / f"{tag}.{what}.hold").unlink()

    def journal(self, tag, what=None):
        path = self.folder / f"{tag}.journal"
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [entry for entry in entries if what in (None, entry["what"])]

    def calls(self, tag):
        return [entry["what"] for entry in self.journal(tag)]

    def entered(self, tag, what):
        return until(lambda: self.journal(tag, what))[0]

    def postgres(self):
        return psutil.Process(int((self.folder / ".outlast/postgres/postmaster.pid").read_text().split()[0]))


class Dev:
    def __init__(self, project, process, log, variables):
        self.project, self.process, self.log = project, process, log
        exports = variables | dict(re.findall(r"export (\w+)=(\S+)", log.read_text()))
        self.url, self.key = exports["OUTLAST_URL"], exports["OUTLAST_API_KEY"]
        self.client = Client(self.url, self.key)

    def outlast(self, *arguments, **options):
        return self.project.outlast(*arguments, **{"OUTLAST_URL": self.url, "OUTLAST_API_KEY": self.key} | options)

    def start(self, tag, tool):
        return self.client.start("support", f"{tag} {tool}")

    def settled(self, run):
        return self.client.wait(run.run_id, PATIENCE)

    def ended(self, run):
        until(lambda: self.settled(run).ended_at)
        return self.client.get(run.run_id)
