"""Deploys the example agent: `cdk deploy` in the checkout."""

from pathlib import Path

import aws_cdk as cdk

from outlast_cdk import DurableAgents

app = cdk.App()
stack = cdk.Stack(app, "OutlastExample")
DurableAgents(
    stack,
    "Agents",
    app="app:harness",
    source=Path(__file__).parents[1] / "examples" / "support",
    bedrock_models=["global.anthropic.claude-sonnet-4-6"],
    webhook_url=app.node.try_get_context("webhook_url"),
)
app.synth()
