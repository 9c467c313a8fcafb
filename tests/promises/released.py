"""The release's functions, as a script that imports the released source. `overlap.py` starts it and calls it.

Its queues and its bucket are the test's: it calls back for them, so that both releases share one of each.
"""

import sys
import threading
from functools import partial
from multiprocessing.connection import Connection
from traceback import format_exc

from outlast.loop.harness import manifest_of
from outlast.loop.mandate import Mandate
from overlap_app import build

import outlast
from outlast.activities import AgentActivities
from outlast.api.resolver import Services
from outlast.deployment import assemble
from outlast.engine.database import Database
from outlast.engine.sealing import LocalMasterKey
from outlast.engine.worker import Worker
from outlast.local.lambda_events import Context
from outlast.loop.limits import Limits
from outlast_functions import activity, api, migrate, sweeper, workflow


class Test:
    def __init__(self, pipe):
        self.pipe, self.turn = pipe, threading.Lock()

    def __getattr__(self, name):
        return partial(self.call_back, name)

    def call_back(self, name, *arguments, **options):
        with self.turn:
            self.pipe.send(("call", (name, arguments, options)))
            return self.pipe.recv()


class Functions:
    def __init__(self, test):
        self.test = test

    def source(self):
        return outlast.__file__

    def defaults(self):
        return {"limits": Limits().model_dump(mode="json"), "mandate": Mandate().model_dump(mode="json")}

    def deploy(self, url, key):
        test, harness = self.test, build(self.test.did)
        self.engine = assemble(Database(lambda: url), test, test, test, LocalMasterKey(bytes(32)))
        self.services, self.activities = Services(self.engine), AgentActivities(self.engine, harness, None)
        migrate.handle(self.engine.database, manifest_of(harness), key)

    def remove(self):
        self.activities.close()
        self.engine.database.close()

    def api(self, event):
        return api.handle(self.services, event, Context())

    def workflow(self, event):
        return workflow.handle(self.engine, event)

    def worker(self, event, chain):
        worker = Worker(self.engine, self.activities, lease_seconds=30, chain=chain, pause=lambda _: None)
        return activity.handle(worker, event, Context())

    def sweeper(self):
        return sweeper.handle(self.engine)


def main():
    pipe = Connection(int(sys.argv[1]))
    functions = Functions(Test(pipe))
    while request := pipe.recv():
        name, arguments = request
        try:
            pipe.send(("returned", getattr(functions, name)(*arguments)))
        except Exception:
            pipe.send(("raised", format_exc()))


if __name__ == "__main__":
    main()
