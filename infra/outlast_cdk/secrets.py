"""Make secrets, and let a function read one."""

import string

import aws_cdk as cdk
from aws_cdk import aws_secretsmanager as secretsmanager
from constructs import Construct

from outlast_cdk.exemptions import exempt
from outlast_cdk.functions import Function


def generated_secret(scope: Construct, id: str, description: str) -> secretsmanager.Secret:
    # 48 letters and digits are also 36 bytes in base64, which is what a webhook's secret must be.
    generator = secretsmanager.SecretStringGenerator(exclude_characters=string.punctuation, password_length=48)
    secret = secretsmanager.Secret(scope, id, description=description, generate_secret_string=generator)
    exempt(secret, "SMG4", "Others hold a copy, so it cannot change on a timer.")
    cdk.CfnOutput(scope, f"{id}Arn", value=secret.secret_arn, description=description)
    return secret


def secret_id(secret: secretsmanager.ISecret) -> str:
    """A secret that was named has only a partial ARN, which Secrets Manager may misread."""
    return secret.secret_full_arn or secret.secret_name


def grant_secret(function: Function, secret: secretsmanager.ISecret) -> None:
    function.allow(["secretsmanager:GetSecretValue"], secret.secret_full_arn or f"{secret.secret_arn}-??????")
    if secret.encryption_key:
        secret.encryption_key.grant_decrypt(function.role)
