"""Reuse a model's answer for a later request that is the same."""

import json
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import timedelta

from pydantic_ai import ModelResponse
from pydantic_core import to_jsonable_python

from outlast.bridge import messages
from outlast.bridge.affinity import without_hints
from outlast.bridge.boundary import Exchange, Interceptor
from outlast.bridge.requests import Halt
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Hook
from outlast.features.spend import ResponseCache, SpendOptions
from outlast.features.spend.ledger import SQL
from outlast.features.spend.meter import UNKNOWN_MODEL, model_id
from outlast.logs import logger
from outlast.loop.hooks import Recorded, StepHooks
from outlast.loop.step import Step

_OF_THE_ANSWER = ("kind", "parts", "model_name", "provider_name", "finish_reason")


class ReuseAnswers(StepHooks):
    cache: "_Cache | None" = None

    def intercept(self, step: Step) -> Interceptor | None:
        if not (step.is_turn and (options := step.options(SpendOptions).response_cache)):
            return None
        self.cache = _Cache(step, options)
        return self.cache.intercept

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        if not (self.cache and outcomes[0].type == "turn_completed"):
            return None
        was_free = self.cache.hit and not step.pending.has_spent
        return Recorded(sql=self.cache.to_store, data={"cache_hit": True, "usage": {}} if was_free else {})


@dataclass
class _Cache:
    step: Step
    options: ResponseCache
    hit: bool = False
    to_store: list[Hook] = field(default_factory=list)

    @asynccontextmanager
    async def intercept(self, exchange: Exchange) -> AsyncIterator[None]:
        key = None
        if model_id(exchange.model) != UNKNOWN_MODEL:
            with self._as_a_miss():
                key = self._key(exchange)
                exchange.response = self._find(key)
                self.hit |= bool(exchange.response)
        yield
        if key and exchange.sent and exchange.response:
            with self._as_a_miss():
                self._keep(key, exchange.response)

    def _key(self, exchange: Exchange) -> bytes:
        run, shared = self.step.claim.run, self.options.scope == "shared"
        conversation = [
            [message["kind"], [{**part, "timestamp": None} for part in message["parts"]]]
            for message in messages.dump(exchange.messages)
        ]
        request = [
            self.options.namespace,
            self.step.info.draw,
            "shared" if shared else [run.tenant, self.step.transcript.tenant_declared],
            [exchange.model.model_id, exchange.model.base_url],
            without_hints(exchange.merged_settings),
            exchange.parameters,
            conversation,
        ]
        return self.step.engine.codec.digest(json.dumps(request, sort_keys=True, default=_comparable))

    def _find(self, key: bytes) -> ModelResponse | None:
        engine, task, max_age = self.step.engine, self.step.claim.task, self.options.max_age
        age = timedelta(seconds=max_age) if max_age else None
        [entry] = engine.database.all(SQL["find_answer"], key=key, max_age=age, run_id=task.run_id, task=task.name)
        if not entry["payload"]:
            if (entry["run_id"], entry["task"]) != (task.run_id, task.name) and self.step.can_be_postponed:
                raise self.step.postponement("cache")
            return None
        answer = engine.codec.decode(entry["run_id"], entry["payload"])
        [response] = messages.load([answer])
        if not (isinstance(response, ModelResponse) and self._fits(answer)):
            return None
        self.to_store.append(Hook("note_cache_hit", {"source": entry["run_id"]}))
        return response

    def _keep(self, key: bytes, response: ModelResponse) -> None:
        [whole] = messages.dump([response])
        answer, run_id = {name: whole[name] for name in _OF_THE_ANSWER}, self.step.claim.run.id
        # One that was cut off may have met a budget's cap, which is not in the key.
        is_cut = response.finish_reason in ("length", "error", "content_filter")
        if response.state == "complete" and not is_cut and self._fits(answer):
            stored = {"key": key, "payload": self.step.engine.codec.encode(run_id, answer)}
            entry = {name: b64encode(data).decode() for name, data in stored.items()}
            self.to_store.append(Hook("store_answer", entry | {"run_id": run_id, "max_age": self.options.max_age}))

    def _fits(self, answer: messages.Json) -> bool:
        cap = self.step.harness.max_result_bytes
        return not cap or messages.json_size(answer["parts"]) <= cap

    @contextmanager
    def _as_a_miss(self) -> Iterator[None]:
        try:
            yield
        except Halt:
            raise
        except Exception as error:
            logger.warning("the cache failed", extra={"run_id": self.step.claim.run.id, "error": type(error).__name__})


def _comparable(value: object) -> object:
    """The same in every process, and never the same for values that differ."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if is_dataclass(value):
        return [type(value).__name__, {f.name: getattr(value, f.name) for f in fields(value) if f.compare}]
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr)
