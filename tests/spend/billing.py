"""A model that reports usage and notes each request, and a deployment whose workers run side by side."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pydantic_ai import Agent, ModelResponse, RequestUsage
from pydantic_ai.models.function import FunctionModel

from outlast.local.lambda_events import Context, sqs_event
from outlast_functions import activity, workflow
from tests.scripted import Script

PRICES = {"prices": {"priced": {"input": 2, "output": 10}}}
TOKENS, COST = 30, 140  # of each reply


class Billed(Script):
    def model(self, name="priced"):
        return FunctionModel(self.respond, model_name=name)

    def agent(self, name="support", **options):
        def look() -> str:
            return "seen"

        return Agent(self.model(), name=name, **{"tools": [look]} | options)

    async def respond(self, messages, info):
        reply = await super().respond(messages, info)
        usage = RequestUsage(input_tokens=20, output_tokens=10)
        return ModelResponse(reply.parts, usage=usage, finish_reason=reply.finish_reason)

    @property
    def reply_caps(self):
        return [(info.model_settings or {}).get("max_tokens") for info in self.infos]


def statuses(deployment, **filters):
    return [entry.status for entry in deployment.client.ledger(**filters)]


def spent(deployment, **filters):
    return sum(entry.input_tokens + entry.output_tokens for entry in deployment.client.ledger(**filters))


@contextmanager
def side_by_side(deployment, threads):
    """Meanwhile, all messages that are due are handled at once, each thread with a worker and a connection."""
    own, workers = threading.local(), []

    def deliver(message):
        if not hasattr(own, "worker"):
            own.worker, _ = deployment._new_worker()
            workers.append(own.worker)
        if message.queue == "workflow":
            workflow.handle(own.worker.engine, sqs_event([message.body]))
        else:
            activity.handle(own.worker, sqs_event([message.body]), Context())

    with ThreadPoolExecutor(threads) as pool:
        deployment.step = lambda: bool(list(pool.map(deliver, list(iter(deployment._cloud.receive, None)))))
        try:
            yield
        finally:
            del deployment.step
            for worker in workers:
                worker.close()
                worker.activities.close()
