"""Pydantic AI's usage, as the counts that history holds."""

from decimal import Decimal

from pydantic_ai import RunUsage

from outlast.engine.workflow import Json

_COUNTED = ("requests", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


def uncounted(counts: Json) -> RunUsage:
    cost = Decimal(counts["cost_usd_micros"]) / 1_000_000 if "cost_usd_micros" in counts else None
    return RunUsage(**{name: counts[name] for name in _COUNTED if name in counts}, cost=cost)


def counted(usage: RunUsage) -> Json:
    counts = {name: getattr(usage, name) for name in _COUNTED if getattr(usage, name)}
    return counts if usage.cost is None else counts | {"cost_usd_micros": round(usage.cost * 1_000_000)}
