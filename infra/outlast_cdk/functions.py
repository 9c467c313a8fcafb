"""A Lambda function with a role and a log group of its own."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import aws_cdk as cdk
import jsii
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from outlast_cdk.bundle import Bundle
from outlast_cdk.exemptions import exempt, exempt_wildcard

_NETWORKING = [
    "ec2:AssignPrivateIpAddresses",
    "ec2:CreateNetworkInterface",
    "ec2:DeleteNetworkInterface",
    "ec2:UnassignPrivateIpAddresses",
]


@dataclass(frozen=True)
class Platform:
    """What all the functions share."""

    bundle: Bundle
    environment: Mapping[str, str]
    vpc: ec2.IVpc | None
    security_group: ec2.ISecurityGroup | None


class Function(Construct):
    def __init__(
        self,
        scope: Construct,
        name: str,
        platform: Platform,
        *,
        timeout: cdk.Duration,
        handler: str | None = None,
        memory_mib: int = 512,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(scope, name.title())
        bundle = self._bundle = platform.bundle
        self.role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        log_group = logs.LogGroup(self, "Logs", retention=logs.RetentionDays.ONE_MONTH)
        log_group.grant_write(self.role)
        if platform.vpc:
            self.allow([*_NETWORKING, "ec2:DescribeNetworkInterfaces", "ec2:DescribeSubnets"], "*")
            exempt_wildcard(self.role, "*", "Lambda requires it of the network actions that attach it to a VPC.")
            # Lambda needs these to attach the function. The function's own code does not.
            from_code = {"Null": {"lambda:SourceFunctionArn": "false"}}
            self.role.add_to_policy(
                iam.PolicyStatement(effect=iam.Effect.DENY, actions=_NETWORKING, resources=["*"], conditions=from_code)
            )
        self.function = lambda_.Function(
            self,
            "Function",
            handler=f"outlast_functions.{handler or name}.handler",
            code=bundle.with_agents if name == "activity" else bundle.without_agents,
            layers=[bundle.layer],
            runtime=bundle.runtime,
            architecture=bundle.architecture,
            timeout=timeout,
            memory_size=memory_mib,
            role=self.role,
            log_group=log_group,
            environment={**(environment or {}), **platform.environment},
            vpc=platform.vpc,
            security_groups=[platform.security_group] if platform.security_group else None,
            # Lambda would cut a run off after 16 hops through SQS. The run's own bounds stop a runaway.
            recursive_loop=lambda_.RecursiveLoop.ALLOW if name in ("workflow", "activity") else None,
        )
        exempt(self.function, "L1", "The runtime is the Python that the dependencies were resolved for.")

    def release(self) -> str:
        """A digest of the function's code and settings, taken at synth, so that later changes to them count."""
        resource = cast(lambda_.CfnFunction, self.function.node.default_child)
        stack, layer = cdk.Stack.of(self), self._bundle.layer_key

        def digest() -> str:
            settings = stack.resolve([resource.code, resource.environment, layer])
            return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

        return cdk.Lazy.string(_Producer(digest))

    def allow(self, actions: Sequence[str], *resources: str, conditions: Mapping[str, Any] | None = None) -> None:
        self.role.add_to_policy(iam.PolicyStatement(actions=[*actions], resources=[*resources], conditions=conditions))


@jsii.implements(cdk.IStableStringProducer)
class _Producer:
    def __init__(self, produce: Callable[[], str]) -> None:
        self._produce = produce

    def produce(self) -> str:
        return self._produce()
