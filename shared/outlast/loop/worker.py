"""What a worker keeps from one activity to the next."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outlast.engine.core import Engine
from outlast.engine.ports import Bus
from outlast.loop.notify import Webhook
from outlast.loop.runner import Runner
from outlast.loop.transcript import Transcripts

if TYPE_CHECKING:
    from outlast.harness import Harness


@dataclass(frozen=True)
class WorkerContext:
    engine: Engine
    harness: "Harness"
    webhook: Webhook | None
    bus: Bus | None
    runner: Runner
    transcripts: Transcripts
    api_url: str
