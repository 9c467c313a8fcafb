"""What invokes the workers and the sweeper."""

from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_scheduler as scheduler
from constructs import Construct

from outlast_cdk.capacity import Concurrency
from outlast_cdk.functions import Function
from outlast_cdk.queues import Queues


def consume(queues: Queues, workflow: Function, activity: Function, limits: Concurrency) -> None:
    for name, queue in queues.live.items():
        function, batch, most = (
            (workflow, 10, limits.workflow) if name == "workflow" else (activity, 1, limits.activity)
        )
        function.function.add_event_source(
            sources.SqsEventSource(queue, batch_size=batch, max_concurrency=most, report_batch_item_failures=True)
        )


def sweep_each_minute(scope: Construct, queues: Queues, sweeper: Function) -> None:
    # A role of its own: the functions may pass the timers' role, and that must not let them invoke anything.
    role = iam.Role(scope, "SweepRole", assumed_by=queues.scheduler)
    role.add_to_policy(
        iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[sweeper.function.function_arn])
    )
    schedule = scheduler.CfnSchedule(
        scope,
        "Sweep",
        group_name=queues.group.ref,
        schedule_expression="rate(1 minute)",
        flexible_time_window=scheduler.CfnSchedule.FlexibleTimeWindowProperty(mode="OFF"),
        target=scheduler.CfnSchedule.TargetProperty(
            arn=sweeper.function.function_arn,
            role_arn=role.role_arn,
            retry_policy=scheduler.CfnSchedule.RetryPolicyProperty(maximum_retry_attempts=0),  # the next is due soon
        ),
    )
    schedule.node.add_dependency(role)
