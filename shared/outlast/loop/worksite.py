"""What a worker keeps from one activity to the next."""

from dataclasses import dataclass

from outlast.engine.core import Engine
from outlast.loop.harness import Harness
from outlast.loop.notify import Webhook
from outlast.loop.runner import Runner
from outlast.loop.transcript import Transcripts


@dataclass(frozen=True)
class Worksite:
    engine: Engine
    harness: Harness
    webhook: Webhook | None
    runner: Runner
    transcripts: Transcripts
