"""The model and tool queues: runs the user's code."""

import os
from functools import cache
from typing import Any

from aws_lambda_powertools.utilities.batch.types import PartialItemFailureResponse
from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.engine.worker import Worker
from outlast.logs import logger
from outlast.loop.activities import LoopActivities
from outlast.loop.loading import load_harness
from outlast.loop.notify import Webhook
from outlast_functions import runtime
from outlast_functions.batches import for_each_task


def handle(worker: Worker, event: dict[str, Any], context: LambdaContext) -> PartialItemFailureResponse:
    def seconds_left() -> float:
        return context.get_remaining_time_in_millis() / 1000

    return for_each_task(event, lambda run_id, name: worker.run_task(run_id, name, seconds_left))


def handler(event: dict[str, Any], context: LambdaContext) -> PartialItemFailureResponse:
    response = handle(worker(), event, context)
    if worker().activities.must_retire:
        # Lambda would freeze the thread and thaw it in a later invocation. The result is recorded,
        # so this message, when it comes again, is dropped.
        logger.warning("retiring this worker: user code is still running past its timeout")
        os._exit(1)
    return response


@cache
def worker() -> Worker:
    settings, engine = runtime.settings(), runtime.engine()
    url, secret = settings.webhook_url, settings.webhook_secret
    webhook = Webhook(url, secret, settings.api_url) if url and secret else None
    activities = LoopActivities(engine, load_harness(settings.app), webhook)
    return Worker(engine, activities, lease_seconds=settings.lease_seconds, chain=settings.chain)
