"""Why a finding of cdk-nag's AwsSolutions pack does not apply. Saying so needs no cdk-nag."""

from typing import Any

import aws_cdk as cdk
from constructs import IConstruct


def exempt(construct: IConstruct, rule: str, reason: str) -> None:
    cdk.Validations.of(construct).acknowledge(
        cdk.Acknowledgment(id=f"AwsSolutions::AwsSolutions-{rule}", reason=reason)
    )


def exempt_wildcard(role: IConstruct, resource: str, reason: str) -> None:
    """Only this one, so that a wildcard which the user adds to the role is still found."""
    exempt(role, f"IAM5[Resource::{_as_cdk_nag_writes(cdk.Stack.of(role).resolve(resource))}]", reason)


def _as_cdk_nag_writes(value: Any) -> str:
    match value:
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_as_cdk_nag_writes, parts))
        case {"Fn::GetAtt": [resource, attribute]}:
            return f"<{resource}.{attribute}>"
        case {"Ref": name}:
            return f"<{name}>"
    return str(value)
