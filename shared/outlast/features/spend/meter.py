"""Reserve before each request to a model, and settle after it."""

import asyncio
import itertools
import math
import random
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from decimal import Decimal

import psycopg
from pydantic_ai.exceptions import ModelHTTPError, ModelRateLimitError
from pydantic_ai.models import Model

from outlast.bridge.boundary import Exchange, Interceptor
from outlast.bridge.errors import was_refused
from outlast.bridge.requests import Halt
from outlast.engine.sql import to_json
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Hook, Json
from outlast.features.agents import AgentFacts
from outlast.features.mesh import MeshFacts
from outlast.features.spend import SpendFacts
from outlast.features.spend.estimate import Estimate, estimate, size_of
from outlast.features.spend.ledger import DEFAULT_REPLY_TOKENS, SQL
from outlast.features.spend.prices import cost_of, highest_rates
from outlast.loop.hooks import Recorded, StepHooks
from outlast.loop.step import Step

FASTEST_TOKENS_A_SECOND = 1000
FORECAST_SLACK_TOKENS = 512
POLL_SECONDS = 0.5
UNKNOWN_MODEL = "unknown"
_FREE = ("rate_limited", "refused")
_EXCEEDED = {"stop": "budget_exceeded"}


class BudgetExceeded(Halt):
    def __str__(self) -> str:
        return "The request was not sent: it does not fit the budget."


class MeterSpend(StepHooks):
    meter: "Meter | None" = None

    def intercept(self, step: Step) -> Interceptor:
        self.meter = Meter(step)
        return self.meter.intercept

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded:
        meter, first, last = self.meter or Meter(step), outcomes[0], outcomes[-1]
        goes_on = first.type == "turn_completed" and not first.data.get("final")
        data = {"unpriced": meter.unpriced, "forecast": goes_on and meter.forecast}
        cut_short = meter.shortened and last.data.get("stop") == "output_capped"
        return Recorded(
            facts=SpendFacts(parked_until=meter.parked_until)
            if meter.parked_until and (meter.refused or cut_short)
            else {},
            data={name: value for name, value in data.items() if value},
            sql=[Hook("settle", settlement(step.claim, [*meter.settled.values()]), lasting=True)]
            if meter.settled
            else (),
            events=[Outcome("bound_reached", dict(_EXCEEDED))] if meter.refused and not step.is_turn else (),
            last=replace(last, data=last.data | _EXCEEDED) if cut_short else None,
        )

    def record_without_step(self, claim: Claim) -> Sequence[Hook]:
        return [Hook("settle", settlement(claim, [{"number": 0}]), lasting=True)]  # what its claim may have reserved


def settlement(claim: Claim, requests: list[Json]) -> Json:
    task = claim.task
    return {"run_id": task.run_id, "task": task.name, "attempt": task.attempt, "requests": requests}


def model_id(model: Model) -> str:
    """It is stored in the clear and shown to operators."""
    plain = model.model_name and re.fullmatch(r"[A-Za-z0-9._:/@+-]{1,256}", model.model_id)
    return model.model_id if plain else UNKNOWN_MODEL


class Meter:
    def __init__(self, step: Step) -> None:
        self._step, self._numbers = step, itertools.count()
        # Not yet in the ledger. The claim may have reserved request 0, which is dropped unless it is sent.
        self.settled: dict[int, Json] = {0: {"number": 0}} if "forecast" in step.claim.task.input else {}
        self._suspended: dict[str, int] = {}  # the numbers of responses that are not yet whole, by their ids
        self.forecast: Json | None = None
        self.parked_until: float | None = None
        self.unpriced = 0
        self.refused = self.shortened = False

    @asynccontextmanager
    async def intercept(self, exchange: Exchange) -> AsyncIterator[None]:
        step, number = self._step, next(self._numbers)
        prompt = estimate(exchange, step.claim.run.id)
        need = self._need(exchange, prompt)
        self.settled.pop(number, None)
        try:
            exchange.reply_cap = await self._reserve(number, need)
        except BaseException:
            self.settled[number] = {"number": number}  # the row may be there all the same
            raise
        reply_tokens = exchange.reply_cap or need["output"]
        self.shortened = reply_tokens < need["output"]
        began, error = time.monotonic(), None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.settled[number] = {"number": number}
            if exchange.sent:
                seconds = time.monotonic() - began
                # A caller who names a huge cap and cancels must not be able to spend a budget that way.
                most = round(max(DEFAULT_REPLY_TOKENS, seconds * FASTEST_TOKENS_A_SECOND)) if error else reply_tokens
                used = self._used(exchange, error, need | {"output": min(reply_tokens, most)})
                self._book(number, exchange, used | {"latency_ms": round(seconds * 1000)})
                self._look_ahead(exchange, prompt, need)
            if not step.is_turn:  # a tool may go on for minutes, and others may be waiting for the room
                with suppress(psycopg.Error):
                    self._flush()

    def _book(self, number: int, exchange: Exchange, used: Json) -> None:
        """A response that is polled for has one row, which holds the latest count."""
        pending, response, first = self._step.pending, exchange.response, self._suspended.get(exchange.polled or "")
        pending.has_spent |= used["status"] not in _FREE
        pending.turned_away |= used["status"] in _FREE
        if first is None:
            self.settled[number] |= used
            self.unpriced += used["cost"] is None
            if response and response.state == "suspended" and response.provider_response_id:
                self._suspended[response.provider_response_id] = number
        elif used["status"] == "ok":
            self.settled[first] = {"number": first} | used

    def _need(self, exchange: Exchange, prompt: Estimate) -> Json:
        model = exchange.model
        own_cap = exchange.merged_settings.get("max_tokens")
        need = {
            "model": model_id(model),
            "input": min(prompt.total, model.context_window or prompt.total),
            "output": own_cap or DEFAULT_REPLY_TOKENS,
            "flexible": not own_cap or None,
            "mesh": MeshFacts.of(self._step.facts | self._step.pending.facts).mesh,
            "run_budgets": self._run_budgets() or None,
        }
        if rates := highest_rates(model, self._step.harness.prices):
            need["input_rate"], need["output_rate"] = map(str, rates)
        return {name: value for name, value in need.items() if value is not None}

    def _run_budgets(self) -> list[Json]:
        state, run_id = self._step.state, self._step.claim.run.id
        return [
            {"run_id": run_id.rsplit(":", up)[0], "tokens": tokens, "cost": cost}
            for up, (tokens, cost) in enumerate(state.budgets)
            if (tokens, cost) != (None, None)
        ]

    async def _reserve(self, number: int, need: Json) -> int | None:
        step = self._step
        while True:
            try:
                self._flush()
                [reply] = step.engine.database.all(
                    SQL["reserve"], **settlement(step.claim, []), number=number, need=to_json(need)
                )
            except psycopg.Error as error:
                step.pending.turned_away = True
                raise ConnectionError("the budget could not be checked") from error
            if reply["verdict"] == "granted":
                reply_cap: int | None = reply["reply_cap"]
                if reply_cap and step.is_shared and step.can_be_postponed and self._room_left(need) < need["output"]:
                    raise step.leave_the_batch()  # its budget could not bear losing this request to a neighbour's crash
                if reply_cap and reply_cap < need["output"]:  # if the reply is cut, a new period may give it more room
                    self.parked_until = self._has_room_at(need, need["output"], once_spent=True)
                return reply_cap
            if reply["verdict"] != "blocked":  # what a fenced worker makes of it is never recorded
                self.refused, shortest = True, 1 if "flexible" in need else need["output"]
                self.parked_until = self._has_room_at(need, shortest, once_spent=False)
                raise BudgetExceeded("bound_reached", _EXCEEDED)
            if step.can_be_postponed:
                raise step.postponement("budget")
            await asyncio.sleep(random.uniform(0.5, 1.5) * POLL_SECONDS)

    def _room_left(self, need: Json) -> int:
        run = self._step.claim.run
        [row] = self._step.engine.database.all(SQL["room_left"], run_id=run.id, tenant=run.tenant, need=to_json(need))
        return int(row["room"] or 0)

    def _has_room_at(self, need: Json, reply: int, *, once_spent: bool) -> float | None:
        """Only a named agent waits for that, and it may be a function whose child has met the budget."""
        step, wanted = self._step, {"need": to_json(need), "reply": reply, "once_spent": once_spent}
        if not (AgentFacts.of(step.facts).op or (step.task.agent and step.claim.run.parent)):
            return None
        at: float | None = step.engine.database.all(SQL["has_room_at"], tenant=step.claim.run.tenant, **wanted)[0]["at"]
        return at

    def _flush(self) -> None:
        if due := [*self.settled.values()]:
            self._step.engine.database.all(SQL["settle"], what=to_json(settlement(self._step.claim, due)))
            for request in due:
                self.settled.pop(request["number"], None)

    def _used(self, exchange: Exchange, error: BaseException | None, reserved: Json) -> Json:
        response, status = exchange.response, error.status_code if isinstance(error, ModelHTTPError) else None
        whole = response is not None and (error is None or response.state == "complete")
        if response and whole and response.usage.total_tokens and response.state != "interrupted":
            usage = response.usage
            tokens = {name: getattr(usage, name) for name in _TOKENS}
            return tokens | {"status": "ok", "cost": cost_of(response, exchange.model, self._step.harness.prices)}
        if error and was_refused(error) and not response:  # a stream that has opened may be billed
            limited = status == 429 or isinstance(error, ModelRateLimitError)
            return dict.fromkeys(_TOKENS, 0) | {"status": "rate_limited" if limited else "refused", "cost": 0}
        prompt, reply = reserved["input"], 0 if status and not response else reserved["output"]
        cost = None
        if "input_rate" in reserved:
            cost = math.ceil(prompt * Decimal(reserved["input_rate"]) + reply * Decimal(reserved["output_rate"]))
        tokens = dict.fromkeys(_TOKENS, 0) | {"input_tokens": prompt, "output_tokens": reply}
        return tokens | {"status": "unreported" if whole else "failed", "cost": cost}

    def _look_ahead(self, exchange: Exchange, prompt: Estimate, need: Json) -> None:
        """The next turn's estimate, less the results of tools, which the flow adds."""
        if response := exchange.response:
            counted = response.usage.input_tokens and response.usage.total_tokens
            so_far = counted or prompt.conversation + size_of(response)
            self.forecast = need | {"input": so_far + prompt.preamble + FORECAST_SLACK_TOKENS}


_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
