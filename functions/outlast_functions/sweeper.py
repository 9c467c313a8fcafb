"""Runs each minute, repairs lost wake-ups, and does a bounded share of the upkeep."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from outlast.agents import firings, schedules
from outlast.api.store import read_manifest
from outlast.engine.core import Engine
from outlast.engine.sweeper import Swept, sweep
from outlast.metric_names import QUEUE_AGE, STALLED, SWEPT
from outlast.spend import books
from outlast.tenants import erasure, rotation
from outlast_functions import runtime, telemetry


def _follow_the_manifest(engine: Engine) -> None:
    if manifest := read_manifest(engine.database):
        schedules.follow_manifest(engine, manifest)
        firings.fire_if_due(engine, manifest)


UPKEEP = (
    _follow_the_manifest,
    books.mark_lost,
    books.drop_expired_answers,
    erasure.go_on_erasing,
    erasure.delete_old_runs,
    erasure.sweep_prefixes,
    rotation.rotate_master_key,
)


def handle(engine: Engine, report: Callable[[Swept], None] = lambda swept: None) -> dict[str, int]:
    """A job that fails does not keep the others from running, but it does fail the invocation, which has an alarm."""
    report(swept := sweep(engine))
    with ExitStack() as jobs:
        for job in reversed(UPKEEP):
            jobs.callback(job, engine)
    return asdict(swept)


@telemetry.invocation
def handler(event: dict[str, Any], context: LambdaContext) -> dict[str, int]:
    return handle(runtime.engine(), _count)


def _count(swept: Swept) -> None:
    for metric, value in ((SWEPT, swept.woken), (STALLED, swept.stalled), (QUEUE_AGE, swept.queue_age)):
        telemetry.count(metric, value)
