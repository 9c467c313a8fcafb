"""Runs each minute, and repairs lost wake-ups."""

from dataclasses import asdict
from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.engine.core import Engine
from outlast.engine.sweeper import sweep
from outlast_functions import runtime


def handle(engine: Engine) -> dict[str, int]:
    return asdict(sweep(engine))


def handler(event: dict[str, Any], context: LambdaContext) -> dict[str, int]:
    return handle(runtime.engine())
