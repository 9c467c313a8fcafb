"""The order of a deploy."""

from collections.abc import Sequence

import aws_cdk as cdk
from aws_cdk import aws_iam as iam
from aws_cdk import aws_secretsmanager as secretsmanager
from constructs import Construct

from outlast_cdk.functions import Function
from outlast_cdk.secrets import grant_secret

DEPLOY_STEP_TIMEOUT = cdk.Duration.minutes(10)


def order_deploy_steps(
    scope: Construct,
    operator_key: secretsmanager.ISecret,
    migrate: Function,
    activity: Function,
    serving: Sequence[Function],
    database: Construct | None,
) -> tuple[Construct, Construct]:
    """Migrate, then let the new code in, then check that it starts and publish its manifest. Gives those two steps."""
    grant_secret(migrate, operator_key)

    def step(id: str, function: Function, **properties: object) -> cdk.CustomResource:
        return cdk.CustomResource(
            scope,
            id,
            resource_type=f"Custom::Outlast{id}",
            service_token=migrate.function.function_arn,
            service_timeout=DEPLOY_STEP_TIMEOUT,
            # It runs again whenever the function's code or settings change.
            properties={"Release": function.release(), **properties},
        )

    schema = step("Schema", migrate, OperatorKeySecret=operator_key.secret_arn)
    if database:
        schema.node.add_dependency(database)
    manifest = step("Manifest", activity, ActivityFunction=activity.function.function_arn)
    for function in serving:
        function.function.node.default_child.node.add_dependency(schema)  # type: ignore[union-attr]
        manifest.node.add_dependency(function)
    # Not in the migrate role's own policy, on which the schema step depends: that would be a cycle.
    invoke = iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[activity.function.function_arn])
    manifest.node.add_dependency(iam.Policy(scope, "CheckActivity", roles=[migrate.role], statements=[invoke]))
    return schema, manifest
