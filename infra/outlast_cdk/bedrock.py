"""Let the activity function call models on Bedrock."""

import re
from collections.abc import Sequence

import aws_cdk as cdk

from outlast_cdk.exemptions import exempt_wildcard
from outlast_cdk.functions import Function

_PROFILE_PREFIX = re.compile(r"^(global|us|us-gov|eu|apac|jp|au|ca)\.")


def grant_bedrock(activity: Function, models: Sequence[str]) -> None:
    stack = cdk.Stack.of(activity)
    actions = ["bedrock:InvokeModel", "bedrock:InvokeModelWithResponseStream"]
    for model in (name.removeprefix("bedrock:") for name in models):
        arn, base = model, "*"
        if not model.startswith("arn:"):
            base = _PROFILE_PREFIX.sub("", model)
            profile = stack.format_arn(service="bedrock", resource="inference-profile", resource_name=model)
            foundation = f"arn:{stack.partition}:bedrock:{stack.region}::foundation-model/{model}"
            arn = foundation if base == model else profile
        activity.allow(actions, arn)
        if "inference-profile/" in arn:  # it also needs its model, in whichever region serves the call
            served = f"arn:{stack.partition}:bedrock:*::foundation-model/{base}"
            through_it = {"StringEquals": {"bedrock:InferenceProfileArn": arn}}
            activity.allow(actions, served, conditions=through_it)
            exempt_wildcard(activity.role, served, "An inference profile may call its model in any region.")
