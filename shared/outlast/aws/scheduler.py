from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from outlast.aws.clients import Clients
from outlast.engine.ports import Message
from outlast.engine.workflow import Queue

AT_FORMAT = "at(%Y-%m-%dT%H:%M:%S)"


class OneTimeSchedules:
    def __init__(
        self,
        clients: Clients,
        group: str,
        role_arn: str,
        queue_arns: Mapping[Queue, str],
        dead_letters_arn: str | None = None,
    ) -> None:
        self._clients = clients
        self._group = group
        self._role_arn = role_arn
        self._queue_arns = queue_arns
        self._on_failure: Any = {"DeadLetterConfig": {"Arn": dead_letters_arn}} if dead_letters_arn else {}

    def create(self, name: str, at: datetime, message: Message) -> None:
        scheduler = self._clients.scheduler
        with suppress(scheduler.exceptions.ConflictException):
            scheduler.create_schedule(
                Name=name,
                ClientToken=name,
                GroupName=self._group,
                ScheduleExpression=at.astimezone(UTC).strftime(AT_FORMAT),
                ScheduleExpressionTimezone="UTC",
                FlexibleTimeWindow={"Mode": "OFF"},
                ActionAfterCompletion="DELETE",
                Target=self._on_failure
                | {"Arn": self._queue_arns[message.queue], "RoleArn": self._role_arn, "Input": message.body},
            )
