"""The workflow queue: decides, and runs no user code."""

from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.engine.core import Engine
from outlast.engine.decider import run_workflow_task
from outlast_functions import runtime, telemetry
from outlast_functions.batches import BatchResponse, for_each, task_in


def handle(engine: Engine, event: dict[str, Any]) -> BatchResponse:
    return for_each(event["Records"], lambda record: run_workflow_task(engine, *task_in(record)))


@telemetry.invocation
def handler(event: dict[str, Any], context: LambdaContext) -> BatchResponse:
    return handle(runtime.engine(), event)
