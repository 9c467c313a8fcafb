"""SQS, Scheduler and EventBridge on moto."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import get_args

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

from outlast.aws.clients import Clients
from outlast.aws.events import SOURCE
from outlast.aws.scheduler import AT_FORMAT
from outlast.engine.workflow import Queue
from outlast.local.wsgi import serving
from outlast.settings import Settings


@contextmanager
def moto_server() -> Iterator[str]:
    """moto would load the user's AWS profile, and fail on a missing one, so this process forgets it meanwhile."""
    hidden = {name: os.environ.pop(name) for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE") if name in os.environ}
    try:
        with serving(DomainDispatcherApplication(create_backend_app)) as url:
            yield url
    finally:
        os.environ.update(hidden)


def create_resources(clients: Clients, name: str, scheduling: Clients | None = None) -> dict[str, str]:
    """The queues and the schedule group, as the settings that name them."""
    urls = {
        queue: clients.sqs.create_queue(QueueName=f"{name}-{queue}", Attributes={"VisibilityTimeout": "60"})["QueueUrl"]
        for queue in get_args(Queue)
    }
    arns = {
        queue: clients.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
        for queue, url in urls.items()
    }
    (scheduling or clients).scheduler.create_schedule_group(Name=name)
    return {
        "OUTLAST_QUEUE_URLS": json.dumps(urls),
        "OUTLAST_QUEUE_ARNS": json.dumps(arns),
        "OUTLAST_SCHEDULE_GROUP": name,
        "OUTLAST_SCHEDULER_ROLE_ARN": "arn:aws:iam::123456789012:role/outlast-scheduler",
    }


class ScheduleClock:
    """moto keeps schedules, but never fires them."""

    def __init__(self, clients: Clients, settings: Settings, scheduling: Clients | None = None) -> None:
        self._clients = clients
        self._scheduling = scheduling or clients
        self._group = settings.schedule_group
        self._urls = {arn: settings.queue_urls[queue] for queue, arn in settings.queue_arns.items()}
        self._known: dict[str, tuple[datetime, str, str]] = {}

    def fire_due(self, now: datetime) -> None:
        scheduler = self._scheduling.scheduler
        for page in scheduler.get_paginator("list_schedules").paginate(GroupName=self._group):
            for name in {summary["Name"] for summary in page["Schedules"]} - self._known.keys():
                schedule = scheduler.get_schedule(GroupName=self._group, Name=name)
                at = datetime.strptime(schedule["ScheduleExpression"], AT_FORMAT).replace(tzinfo=UTC)
                self._known[name] = (at, self._urls[schedule["Target"]["Arn"]], schedule["Target"]["Input"])
        for name, (at, url, body) in list(self._known.items()):
            if at <= now:
                self._clients.sqs.send_message(QueueUrl=url, MessageBody=body)
                scheduler.delete_schedule(GroupName=self._group, Name=name)
                del self._known[name]


def watch_bus(clients: Clients, name: str, queue_name: str) -> str:
    """Make the bus if it is missing, and a queue that gets what Outlast puts on it. Returns the queue's URL."""
    events, url = clients.events, clients.sqs.create_queue(QueueName=queue_name)["QueueUrl"]
    with suppress(events.exceptions.ResourceAlreadyExistsException):
        if name != "default":
            events.create_event_bus(Name=name)
    events.put_rule(Name=queue_name, EventBusName=name, EventPattern=json.dumps({"source": [SOURCE]}))
    arn = clients.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    events.put_targets(Rule=queue_name, EventBusName=name, Targets=[{"Id": "terminal", "Arn": arn}])
    return url
