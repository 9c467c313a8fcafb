"""SQS batches, with a failure reported for each message alone."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from outlast.logs import log_error

Record: TypeAlias = dict[str, Any]
BatchResponse: TypeAlias = dict[str, list[dict[str, str]]]


def task_in(record: Record) -> tuple[str, str]:
    body = json.loads(record["body"])
    return body["run_id"], body["task"]


def for_each(records: Iterable[Record], handle: Callable[[Record], object]) -> BatchResponse:
    failures = []
    for record in records:
        try:
            handle(record)
        except Exception as error:
            log_error("a task failed", error, message_id=record["messageId"])
            failures.append({"itemIdentifier": record["messageId"]})
    return {"batchItemFailures": failures}
