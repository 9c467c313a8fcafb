"""Runs each minute, and repairs lost wake-ups."""

from dataclasses import asdict
from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.engine.core import Engine
from outlast.engine.sweeper import sweep
from outlast.metric_names import QUEUE_AGE, STALLED, SWEPT
from outlast_functions import runtime, telemetry


def handle(engine: Engine) -> dict[str, int]:
    return asdict(sweep(engine))


@telemetry.invocation
def handler(event: dict[str, Any], context: LambdaContext) -> dict[str, int]:
    swept = handle(runtime.engine())
    for metric, field in ((SWEPT, "woken"), (STALLED, "stalled"), (QUEUE_AGE, "queue_age")):
        telemetry.count(metric, swept[field])
    return swept
