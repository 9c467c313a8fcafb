"""Costs, in millionths of a US dollar: from the app's own prices, or else from genai-prices."""

from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache

from pydantic_ai import ModelResponse, RequestUsage
from pydantic_ai._genai_prices import best_effort_price, fill_response_cost
from pydantic_ai.models import Model

from outlast.features.spend import Price

MILLION = 1_000_000


def highest_rates(model: Model, prices: Mapping[str, Price]) -> tuple[Decimal, Decimal] | None:
    """The most that one input token and one output token can cost."""
    if price := _own_price(model, prices):
        return max(
            rate for rate in (price.input, price.cache_read, price.cache_write) if rate is not None
        ), price.output
    return _published_rates(model.model_name, model.system, model.base_url)


def cost_of(response: ModelResponse, model: Model, prices: Mapping[str, Price]) -> int | None:
    """It is noted in the response too, so that the run's usage agrees with the ledger."""
    usage = response.usage
    if price := _own_price(model, prices):
        cached = ((usage.cache_read_tokens, price.cache_read), (usage.cache_write_tokens, price.cache_write))
        adjustment = sum(tokens * (rate - price.input) for tokens, rate in cached if rate is not None)
        usage.cost = (usage.input_tokens * price.input + adjustment + usage.output_tokens * price.output) / MILLION
    fill_response_cost(response)
    return None if usage.cost is None else round(usage.cost * MILLION)


def _own_price(model: Model, prices: Mapping[str, Price]) -> Price | None:
    return prices.get(model.model_id) or prices.get(model.model_name)


@lru_cache(256)
def _published_rates(name: str, system: str, url: str | None) -> tuple[Decimal, Decimal] | None:
    """Of a million tokens, which are past every tier. The dollars for those are the millionths for one."""

    def dollars(**tokens: int) -> Decimal | None:
        usage = RequestUsage(details=None, input_tokens=MILLION, **tokens)
        price = best_effort_price(usage, model_name=name, provider_name=system, provider_api_url=url)
        return price.total_price if price else None

    plain, with_output = dollars(), dollars(output_tokens=MILLION)
    if plain is None or with_output is None:
        return None
    return max(plain, dollars(cache_write_tokens=MILLION, cache_write_1h_tokens=MILLION) or plain), with_output - plain
