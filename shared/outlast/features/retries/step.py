"""Start the next batch of retries, each just as the API would for the key that asked."""

from outlast.bridge.errors import retry_after
from outlast.engine.worker import Claim, Outcome
from outlast.loop.worker import WorkerContext


def retry_the_next(worker: WorkerContext, claim: Claim) -> list[Outcome]:
    from outlast.features.retries.starting import retry_batch  # it loads the API, which no other activity needs

    return [Outcome("retried", retry_batch(worker.engine, claim, lambda error: retry_after(error) is not None))]
