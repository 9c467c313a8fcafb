from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from outlast.aws.clients import Clients
from outlast.engine.ports import Message
from outlast.engine.workflow import Queue

AT_FORMAT = "at(%Y-%m-%dT%H:%M:%S)"


@dataclass(frozen=True)
class OneTimeSchedules:
    clients: Clients
    group: str
    role_arn: str
    queue_arns: Mapping[Queue, str]
    dead_letters_arn: str | None = None

    def create(self, name: str, at: datetime, message: Message) -> None:
        scheduler = self.clients.scheduler
        target: Any = {"Arn": self.queue_arns[message.queue], "RoleArn": self.role_arn, "Input": message.body}
        if self.dead_letters_arn:
            target["DeadLetterConfig"] = {"Arn": self.dead_letters_arn}
        with suppress(scheduler.exceptions.ConflictException):
            scheduler.create_schedule(
                Name=name,
                ClientToken=name,
                GroupName=self.group,
                ScheduleExpression=at.astimezone(UTC).strftime(AT_FORMAT),
                ScheduleExpressionTimezone="UTC",
                FlexibleTimeWindow={"Mode": "OFF"},
                ActionAfterCompletion="DELETE",
                Target=target,
            )
