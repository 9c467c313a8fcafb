"""SQS batches, with a failure reported for each message alone."""

from collections.abc import Callable
from typing import Any

from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response
from aws_lambda_powertools.utilities.batch.types import PartialItemFailureResponse
from aws_lambda_powertools.utilities.data_classes.sqs_event import SQSRecord

from outlast.logs import log_error


class TaskFailed(Exception):
    """Stands in for the real error, whose message may quote user data."""


def for_each_task(event: dict[str, Any], run_task: Callable[[str, str], None]) -> PartialItemFailureResponse:
    def handle(record: SQSRecord) -> None:
        try:
            run_task(record.json_body["run_id"], record.json_body["task"])
        except Exception as error:
            log_error("a task failed", error, message_id=record.message_id)
            raise TaskFailed from None

    processor = BatchProcessor(EventType.SQS, raise_on_entire_batch_failure=False)
    return process_partial_response(event, handle, processor)
