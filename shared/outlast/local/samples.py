"""Try `start_from` with a sample of what a queue or a rule would send."""

import json
from typing import Any

from outlast.api.intake import Source, start_from
from outlast.api.problems import Problem
from outlast.api.resolver import Services
from outlast.client.connection import ApiError


def start_from_sample(services: Services, sample: Any, kind: str, tenant: str | None = None) -> list[str]:
    """The ids of the runs. A message that would go to the dead letters raises `ApiError`."""
    match sample:
        case {"Records": [*records]} if all(map(_is_a_message, records)):
            is_rule = False
        case {"detail": _}:
            records, is_rule = [{"body": json.dumps(sample)}], True
        case _:
            shapes = "Lambda's SQS event, whose `Records` have a `messageId` and a `body`, or an event with a `detail`"
            raise ApiError(422, "invalid_request", f"A sample must be {shapes}.")
    source = Source(name="sample", kind=kind, tenant=tenant, is_rule=is_rule)
    try:
        return [start_from(services, source, record).id for record in records]
    except Problem as problem:
        raise ApiError(problem.status, problem.code, problem.detail) from None


def _is_a_message(record: object) -> bool:
    match record:
        case {"messageId": str(), "body": str(), **rest}:
            attributes = rest.get("messageAttributes") or {}
            return isinstance(attributes, dict) and all(isinstance(each, dict) for each in attributes.values())
    return False
