"""Wait out a failure that passes and that surely cost nothing. The wait is a timer, and spends no attempt."""

import math
import random

from pydantic_ai.exceptions import ModelInvalidResponseError

from outlast.bridge.errors import refuses_any_request, retry_after
from outlast.engine import history
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.loop.state import OUTAGE
from outlast.loop.step import Step

MAX_PAUSE_SECONDS = 300


def seconds_left(step: Step) -> float:
    """For which this step may still wait. None are if it may have cost something."""
    timeout, waiting = step.state.limits.outage_timeout, step.state.waiting
    recovery = step.profile.model_recovery if step.is_turn else None
    if not step.pending.cost_nothing or (recovery and "max_attempts" in recovery.model_fields_set):
        return 0
    if not (waiting and waiting.reason == OUTAGE):
        return timeout
    first = history.one(step.engine, step.claim.run.id, waiting.first)
    return timeout - (step.engine.now() - first.at).total_seconds()


def has_timed_out(step: Step) -> bool:
    waiting = step.state.waiting
    return bool(waiting and waiting.reason == OUTAGE and step.pending.cost_nothing and seconds_left(step) <= 0)


def backoff(earlier: int) -> float:
    return round(random.uniform(0.5, 1) * min(2.0 ** min(earlier + 1, 16), MAX_PAUSE_SECONDS), 2)


def stops_all_work(step: Step, error: BaseException) -> Json:
    """What the failure's event says if another input would have fared no better."""
    passes = retry_after(error) is not None
    if step.pending.cost_nothing and (passes or refuses_any_request(error)):
        return {"blocked": True}
    is_garbled = isinstance(error, ModelInvalidResponseError)
    return {"may_be_blocked": True} if passes or is_garbled or not step.pending.opened else {}


def wait_out(step: Step, error: BaseException) -> Json | None:
    """What the failure's event says of the wait, or None if there is to be none."""
    if (asked := retry_after(error)) is None or (left := seconds_left(step)) <= 0:
        return None
    earlier = step.claim.task.input.get("postponed", 0) if step.is_call else step.state.postponements
    # Runs that were all told to come back at one time are spread out too.
    pause = max(backoff(earlier), asked + random.uniform(0, min(asked, MAX_PAUSE_SECONDS) / 2))
    return {"waiting_for": OUTAGE, "retry_after": math.ceil(min(pause, left) * 100) / 100}


def until_storage_is_back(claim: Claim) -> Outcome:
    """S3 or KMS is down, so this event has no payload."""
    wait = {"waiting_for": OUTAGE, "retry_after": backoff((claim.run.state or {}).get("postponements", 0))}
    if claim.task.type != "tool":
        return Outcome("turn_postponed", wait)
    return Outcome("tool_postponed", wait | {"position": claim.task.input["position"], "input": claim.task.input})
