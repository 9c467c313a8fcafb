"""The workflow queue: decides, and runs no user code."""

from functools import partial
from typing import Any

from aws_lambda_powertools.utilities.batch.types import PartialItemFailureResponse
from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.engine.core import Engine
from outlast.engine.decider import run_workflow_task
from outlast_functions import runtime, telemetry
from outlast_functions.batches import for_each_task


def handle(engine: Engine, event: dict[str, Any]) -> PartialItemFailureResponse:
    return for_each_task(event, partial(run_workflow_task, engine))


@telemetry.invocation
def handler(event: dict[str, Any], context: LambdaContext) -> PartialItemFailureResponse:
    return handle(runtime.engine(), event)
