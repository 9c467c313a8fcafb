"""A user's queue, or a rule's: each message starts a run."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.api.intake import SETTINGS, Source, start_from
from outlast.api.problems import Problem
from outlast.api.resolver import Services, as_problem
from outlast.logs import logger
from outlast_functions import runtime, telemetry
from outlast_functions.batches import BatchResponse, Record

_PASSING = ("thread_busy", "thread_taken")


def handle(
    services: Services, source: Source, event: dict[str, Any], bury: Callable[[Record, Problem], None]
) -> BatchResponse:
    """A message that may yet start a run stays in its queue. One that never will is buried."""
    again = []
    for record in event["Records"]:
        try:
            start_from(services, source, record)
        except Exception as error:
            problem = as_problem(error)
            logger.warning("a message started no run", extra={"message_id": record["messageId"], "code": problem.code})
            if problem.status == 429 or problem.status >= 500 or problem.code in _PASSING:
                again.append(record["messageId"])
            else:
                bury(record, problem)
    return {"batchItemFailures": [{"itemIdentifier": id} for id in again]}


@telemetry.invocation
def handler(event: dict[str, Any], context: LambdaContext) -> BatchResponse:
    source = Source.model_validate_json(os.environ["OUTLAST_SOURCE"])
    return handle(_services(), source, event, partial(_bury, source.dead_letters_url))


def _bury(url: str, record: Record, problem: Problem) -> None:
    settings = (record.get("messageAttributes") or {}).get(SETTINGS, {}).get("stringValue")
    cause = "".join(each if each.isprintable() else "?" for each in problem.detail)  # SQS refuses some characters
    said = {"code": problem.code, "cause": cause, "message_id": record["messageId"], SETTINGS: settings}
    attributes: Any = {name: {"DataType": "String", "StringValue": value} for name, value in said.items() if value}
    runtime.clients().sqs.send_message(QueueUrl=url, MessageBody=record["body"], MessageAttributes=attributes)


@cache
def _services() -> Services:
    return Services(runtime.engine())
