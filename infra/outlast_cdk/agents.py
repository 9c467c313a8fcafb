"""The construct that users deploy."""

import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path

import aws_cdk as cdk
from aws_cdk import aws_apigatewayv2 as http
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_scheduler as scheduler
from aws_cdk import aws_secretsmanager as secretsmanager
from aws_cdk import aws_sns as sns
from constructs import Construct

from outlast_cdk import capacity
from outlast_cdk.bundle import Bundle
from outlast_cdk.database import Aurora, default_vpc
from outlast_cdk.exemptions import exempt, exempt_wildcard
from outlast_cdk.functions import Function, Platform
from outlast_cdk.gateway import Gateway
from outlast_cdk.monitoring import Monitoring
from outlast_cdk.queues import ACTIVITY_TIMEOUT, WORKFLOW_TIMEOUT, Queues

DEPLOY_STEP_TIMEOUT = cdk.Duration.minutes(10)
_PROFILE_PREFIX = re.compile(r"^(global|us|us-gov|eu|apac|jp|au|ca)\.")


class DurableAgents(Construct):
    """A whole deployment of the harness `app`, whose code is in the folder `source`. See docs/deploy.md."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        app: str,
        source: str | Path,
        bedrock_models: Sequence[str] = (),
        secrets: Mapping[str, secretsmanager.ISecret] | None = None,
        environment: Mapping[str, str] | None = None,
        memory_mib: int = 1024,
        concurrency: int | None = None,
        chain: bool = False,
        webhook_url: str | None = None,
        webhook_secret: secretsmanager.ISecret | None = None,
        authorizer: http.IHttpRouteAuthorizer | None = None,
        requests_per_second: int = 50,
        public_url: str | None = None,
        vpc: ec2.IVpc | None = None,
        database_secret: secretsmanager.ISecret | None = None,
        max_connections: int | None = None,
        max_acu: float = 4,
        rds_proxy: bool = False,
        alarm_topic: sns.ITopic | None = None,
        python: str = "3.13",
        architecture: lambda_.Architecture | None = None,
    ) -> None:
        super().__init__(scope, id)
        if database_secret and rds_proxy:
            raise ValueError(
                "`rds_proxy` is for the Aurora that Outlast makes. Put your own proxy's host in the secret."
            )
        architecture = architecture or lambda_.Architecture.ARM_64
        bundle = Bundle(
            self, "Bundle", app=app, source=Path(source).resolve(), python=python, architecture=architecture
        )
        self._queues = queues = Queues(self, "Queues")
        self._make_storage()
        service = f"{cdk.Stack.of(self).stack_name}-{id}"
        shared = {**queues.environment, "OUTLAST_PAYLOAD_BUCKET": self.bucket.bucket_name, "OUTLAST_SERVICE": service}

        self.vpc = vpc or (None if database_secret else default_vpc(self))
        self.security_group = ec2.SecurityGroup(self, "Functions", vpc=self.vpc) if self.vpc else None
        aurora = None
        if not database_secret:
            assert self.vpc and self.security_group
            aurora = Aurora(
                self,
                "Database",
                vpc=self.vpc,
                clients=self.security_group,
                key=self.key,
                max_acu=max_acu,
                proxy=rds_proxy,
            )
            database_secret = aurora.secret
            max_connections = max_connections or aurora.max_connections * (10 if rds_proxy else 1)
            if aurora.proxy_host:
                shared["OUTLAST_DATABASE_HOST"] = aurora.proxy_host
        self.cluster = aurora.cluster if aurora else None
        shared["OUTLAST_DATABASE_SECRET"] = _secret_id(database_secret)
        self._platform = Platform(bundle, shared, self.vpc, self.security_group)

        api = Function(self, "api", self._platform, timeout=cdk.Duration.seconds(29), memory_mib=1024)
        gateway = Gateway(
            self, "Gateway", function=api.function, authorizer=authorizer, requests_per_second=requests_per_second
        )
        self.api, self.url = gateway.api, public_url or gateway.api.api_endpoint
        self._routes = gateway.routes
        settings = {
            "PYDANTIC_AI_NO_VERSION_CHECK": "1",
            "AWS_READ_TIMEOUT": str(int(ACTIVITY_TIMEOUT.to_seconds())),  # Pydantic AI's Bedrock client stops at 300
            **(environment or {}),
            "OUTLAST_APP": app,
            "OUTLAST_API_URL": self.url,
            "OUTLAST_CHAIN": str(chain),
        }
        activity = Function(
            self, "activity", self._platform, timeout=ACTIVITY_TIMEOUT, memory_mib=memory_mib, environment=settings
        )
        workflow = Function(self, "workflow", self._platform, timeout=WORKFLOW_TIMEOUT)
        sweeper = Function(self, "sweeper", self._platform, timeout=cdk.Duration.minutes(1))
        migrate = Function(self, "migrate", self._platform, timeout=DEPLOY_STEP_TIMEOUT)
        serving = {"api": api, "workflow": workflow, "activity": activity, "sweeper": sweeper}
        self.activity_function = activity.function

        for function in (*serving.values(), migrate):
            _grant_secret(function, database_secret)
        for function in (api, activity):
            self._grant_payloads(function)
        queues.grant_sending(api.role, "workflow")
        for function in (workflow, activity, sweeper):
            queues.grant_waking(function.role)
        _grant_bedrock(activity, bedrock_models)
        self._give_secrets(activity, dict(secrets or {}), webhook_url, webhook_secret)
        self._consume(workflow, activity, capacity.fit(max_connections or 100, concurrency))
        self._sweep_each_minute(sweeper)
        self._order_the_deploy(migrate, activity, list(serving.values()), database=aurora)

        functions = {name: function.function for name, function in serving.items()}
        monitoring = Monitoring(
            self, "Monitoring", service=service, queues=queues, functions=functions, api=self.api, topic=alarm_topic
        )
        self.alarms = monitoring.alarms
        cdk.CfnOutput(self, "Url", value=self.url, description="OUTLAST_URL")

    @property
    def grant_principal(self) -> iam.IPrincipal:
        """Whom your tools act as, so `table.grant_read_data(agents.grant_principal)` works."""
        return self.activity_function.grant_principal

    def grant_invoke(self, caller: iam.IGrantable) -> None:
        """Let a caller through an IAM authorizer."""
        for route in self._routes:
            route.grant_invoke(caller)

    def _make_storage(self) -> None:
        self.key = kms.Key(self, "Key", enable_key_rotation=True, removal_policy=cdk.RemovalPolicy.RETAIN)
        self.bucket = s3.Bucket(
            self,
            "Payloads",
            encryption_key=self.key,
            bucket_key_enabled=True,
            enforce_ssl=True,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            removal_policy=cdk.RemovalPolicy.RETAIN,
        )
        exempt(self.bucket, "S1", "Only two roles can reach it, and each run's history records what they wrote.")

    def _grant_payloads(self, function: Function) -> None:
        function.allow(["s3:GetObject", "s3:PutObject"], self.bucket.arn_for_objects("*"))
        exempt_wildcard(function.role, self.bucket.arn_for_objects("*"), "Payloads are named at run time.")
        function.allow(["s3:ListBucket"], self.bucket.bucket_arn)  # or a missing object is a 403, not a 404
        function.allow(["kms:Decrypt", "kms:GenerateDataKey"], self.key.key_arn)

    def _give_secrets(
        self,
        activity: Function,
        secrets: dict[str, secretsmanager.ISecret],
        webhook_url: str | None,
        webhook_secret: secretsmanager.ISecret | None,
    ) -> None:
        self.webhook_secret = webhook_secret
        if webhook_url:
            self.webhook_secret = webhook_secret or self._generated_secret(
                "WebhookSecret", "Verifies approval webhooks"
            )
            secrets["OUTLAST_WEBHOOK_SECRET"] = self.webhook_secret
            activity.function.add_environment("OUTLAST_WEBHOOK_URL", webhook_url)
        for secret in secrets.values():
            _grant_secret(activity, secret)
        ids = {name: _secret_id(secret) for name, secret in secrets.items()}
        activity.function.add_environment("OUTLAST_SECRETS", cdk.Stack.of(self).to_json_string(ids))

    def _generated_secret(self, id: str, description: str) -> secretsmanager.Secret:
        # 48 letters and digits are also 36 bytes in base64, which is what a webhook's secret must be.
        generator = secretsmanager.SecretStringGenerator(exclude_characters=string.punctuation, password_length=48)
        secret = secretsmanager.Secret(self, id, description=description, generate_secret_string=generator)
        exempt(secret, "SMG4", "Others hold a copy, so it cannot change on a timer.")
        cdk.CfnOutput(self, f"{id}Arn", value=secret.secret_arn, description=description)
        return secret

    def _consume(self, workflow: Function, activity: Function, limits: capacity.Concurrency) -> None:
        for name, queue in self._queues.live.items():
            function, batch, most = (
                (workflow, 10, limits.workflow) if name == "workflow" else (activity, 1, limits.activity)
            )
            function.function.add_event_source(
                sources.SqsEventSource(queue, batch_size=batch, max_concurrency=most, report_batch_item_failures=True)
            )

    def _sweep_each_minute(self, sweeper: Function) -> None:
        # A role of its own: the functions may pass the timers' role, and that must not let them invoke anything.
        role = iam.Role(self, "SweepRole", assumed_by=self._queues.scheduler)
        role.add_to_policy(
            iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[sweeper.function.function_arn])
        )
        schedule = scheduler.CfnSchedule(
            self,
            "Sweep",
            group_name=self._queues.group.ref,
            schedule_expression="rate(1 minute)",
            flexible_time_window=scheduler.CfnSchedule.FlexibleTimeWindowProperty(mode="OFF"),
            target=scheduler.CfnSchedule.TargetProperty(
                arn=sweeper.function.function_arn,
                role_arn=role.role_arn,
                retry_policy=scheduler.CfnSchedule.RetryPolicyProperty(
                    maximum_retry_attempts=0
                ),  # the next is due soon
            ),
        )
        schedule.node.add_dependency(role)

    def _order_the_deploy(
        self, migrate: Function, activity: Function, serving: Sequence[Function], database: Construct | None
    ) -> None:
        """Migrate, then let the new code in, then check that it starts and publish its manifest."""
        self.operator_key = self._generated_secret("OperatorKey", "The first operator key: OUTLAST_API_KEY")
        _grant_secret(migrate, self.operator_key)

        def step(id: str, function: Function, **properties: object) -> cdk.CustomResource:
            return cdk.CustomResource(
                self,
                id,
                resource_type=f"Custom::Outlast{id}",
                service_token=migrate.function.function_arn,
                service_timeout=DEPLOY_STEP_TIMEOUT,
                # It runs again whenever the function's code or settings change.
                properties={"Release": function.release(), **properties},
            )

        schema = step("Schema", migrate, OperatorKeySecret=self.operator_key.secret_arn)
        if database:
            schema.node.add_dependency(database)
        manifest = step("Manifest", activity, ActivityFunction=activity.function.function_arn)
        for function in serving:
            function.function.node.default_child.node.add_dependency(schema)  # type: ignore[union-attr]
            manifest.node.add_dependency(function)
        # Not in the migrate role's own policy, on which the schema step depends: that would be a cycle.
        invoke = iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[activity.function.function_arn])
        manifest.node.add_dependency(iam.Policy(self, "CheckActivity", roles=[migrate.role], statements=[invoke]))


def _secret_id(secret: secretsmanager.ISecret) -> str:
    """A secret that was named has only a partial ARN, which Secrets Manager may misread."""
    return secret.secret_full_arn or secret.secret_name


def _grant_secret(function: Function, secret: secretsmanager.ISecret) -> None:
    function.allow(["secretsmanager:GetSecretValue"], secret.secret_full_arn or f"{secret.secret_arn}-??????")
    if secret.encryption_key:
        secret.encryption_key.grant_decrypt(function.role)


def _grant_bedrock(activity: Function, models: Sequence[str]) -> None:
    stack = cdk.Stack.of(activity)
    actions = ["bedrock:InvokeModel", "bedrock:InvokeModelWithResponseStream"]
    for model in (name.removeprefix("bedrock:") for name in models):
        arn, base = model, "*"
        if not model.startswith("arn:"):
            base = _PROFILE_PREFIX.sub("", model)
            profile = stack.format_arn(service="bedrock", resource="inference-profile", resource_name=model)
            arn = (
                f"arn:{stack.partition}:bedrock:{stack.region}::foundation-model/{model}" if base == model else profile
            )
        activity.allow(actions, arn)
        if "inference-profile/" in arn:  # it also needs its model, in whichever region serves the call
            served = f"arn:{stack.partition}:bedrock:*::foundation-model/{base}"
            through_it = {"StringEquals": {"bedrock:InferenceProfileArn": arn}}
            activity.role.add_to_policy(iam.PolicyStatement(actions=actions, resources=[served], conditions=through_it))
            exempt_wildcard(activity.role, served, "An inference profile may call its model in any region.")
