"""Synthesizes stacks, without bundling, into the folder that it is given. cdk-nag checks two of them."""

import sys
from pathlib import Path

import aws_cdk as cdk
from aws_cdk import aws_apigatewayv2_authorizers as authorizers
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sqs as sqs
from aws_cdk.aws_secretsmanager import Secret
from cdk_nag import AwsSolutionsChecks

from outlast_cdk import DurableAgents

EXAMPLE = {"app": "app:harness", "source": Path(__file__).parents[2] / "examples" / "support"}


def synthesize(name, options):
    app = cdk.App(outdir=str(Path(sys.argv[1], name)), context={"aws:cdk:bundling-stacks": []})
    stack = cdk.Stack(app, "Stack")
    agents = DurableAgents(stack, "Agents", **EXAMPLE | options(stack))
    if name == "connected":
        orders = sqs.Queue.from_queue_arn(stack, "Orders", "arn:aws:sqs:us-east-1:123456789012:orders")
        agents.start_from(orders, kind="support", tenant="acme")
        agents.start_from(events.Rule(stack, "Lost", event_pattern={"source": ["shop"]}), kind="support")
    if name in ("default", "connected"):
        cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    if name == "own_database":
        agents.grant_invoke(iam.Role(stack, "Caller", assumed_by=iam.AccountRootPrincipal()))
        sns.Topic(stack, "Orders").grant_publish(agents.grant_principal)
    app.synth()


def default(stack):
    return {"bedrock_models": ["global.anthropic.claude-sonnet-4-6"], "webhook_url": "https://example.com/hook"}


def connected(stack):
    return default(stack) | {"webhook_events": ["run.failed"], "event_bus": events.EventBus(stack, "Bus")}


def own_network(stack):
    return {
        "vpc": ec2.Vpc(stack, "Mine"),
        "rds_proxy": True,
        "concurrency": 500,
        "chain": True,
        "activity_timeout": cdk.Duration.minutes(30),
        "model_batch": 10,
        "memory_mib": 2048,
        "alarm_topic": sns.Topic(stack, "Alarms"),
        "authorizer": authorizers.HttpJwtAuthorizer("Jwt", "https://example.com", jwt_audience=["outlast"]),
    }


def own_database(stack):
    return {
        "database_secret": Secret.from_secret_name_v2(stack, "Database", "database"),
        "secrets": {"OPENAI_API_KEY": Secret.from_secret_name_v2(stack, "OpenAi", "openai")},
        "authorizer": authorizers.HttpIamAuthorizer(),
    }


for options in (default, connected, own_network, own_database):
    synthesize(options.__name__, options)

for name, bad in {
    "module": {"app": "nope:harness"},
    "events": {"webhook_events": ["run.failed"]},
    "form": {"app": "app.py"},
    "concurrency": {"concurrency": 900},
    "timeout": {"activity_timeout": cdk.Duration.hours(1)},
    "batch": {"model_batch": 11},
}.items():
    try:
        synthesize("refused", lambda stack, bad=bad: bad)
    except Exception as error:
        Path(sys.argv[1], f"{name}.error").write_text(str(error))
