"""A queue or a rule whose messages start runs."""

from collections.abc import Callable, Mapping

import aws_cdk as cdk
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from outlast_cdk.exemptions import exempt
from outlast_cdk.functions import Function
from outlast_cdk.triggers import LEAST

TIMEOUT = cdk.Duration.seconds(29)  # Lambda refuses a queue whose visibility timeout, 30 s by default, is shorter
RETENTION = cdk.Duration.days(14)


class Intake(Construct):
    def __init__(
        self,
        scope: Construct,
        id: str,
        source: sqs.IQueue | events.Rule,
        settings: Mapping[str, str | None],
        make_function: Callable[[Construct, Mapping[str, str]], Function],
        after: Construct,
    ) -> None:
        super().__init__(scope, id)
        self.dead_letters = sqs.Queue(self, "DeadLetters", retention_period=RETENTION, enforce_ssl=True)
        exempt(self.dead_letters, "SQS3", "It is a dead-letter queue, to which the function sends with the cause.")
        self.queue = self._queue_for(source) if isinstance(source, events.Rule) else source
        described = {**settings, "is_rule": self.queue is not source, "dead_letters_url": self.dead_letters.queue_url}
        self.function = make_function(self, {"OUTLAST_SOURCE": cdk.Stack.of(self).to_json_string(described)})
        self.function.allow(["sqs:SendMessage"], self.dead_letters.queue_arn)
        # One at a time, so that a FIFO queue keeps its order when a message must wait.
        trigger = sources.SqsEventSource(
            self.queue, batch_size=1, max_concurrency=LEAST, report_batch_item_failures=True
        )
        self.function.function.add_event_source(trigger)
        for child in self.function.function.node.children:
            if isinstance(child, lambda_.EventSourceMapping):
                child.node.add_dependency(after)

    def _queue_for(self, rule: events.Rule) -> sqs.Queue:
        queue = sqs.Queue(
            self, "Events", retention_period=RETENTION, visibility_timeout=cdk.Duration.minutes(3), enforce_ssl=True
        )
        exempt(queue, "SQS3", "The function moves a bad message itself, and any other must outlast an outage.")
        rule.add_target(targets.SqsQueue(queue, dead_letter_queue=self.dead_letters))
        return queue
