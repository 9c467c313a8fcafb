import os
import platform
import sys

import aws_cdk as cdk
from aws_cdk.aws_lambda import Architecture
from aws_cdk.aws_secretsmanager import Secret

from outlast_cdk import DurableAgents

app = cdk.App()
stack = cdk.Stack(app, "Test")
DurableAgents(
    stack,
    "Agents",
    app="app:harness",
    source=".",
    database_secret=Secret.from_secret_name_v2(stack, "Database", "database"),
    secrets={"MODEL_KEY": Secret.from_secret_name_v2(stack, "ModelKey", "model-key")},
    environment={"CURRENCY": "EUR"},
    webhook_url=os.environ["WEBHOOK_URL"],
    # The emulator runs the bundle with this machine's Python.
    python="{}.{}".format(*sys.version_info),
    architecture=Architecture.X86_64 if platform.machine() == "x86_64" else Architecture.ARM_64,
)
app.synth()
