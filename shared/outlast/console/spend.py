"""Spend by day, tenant and model, against the budgets."""

from collections import Counter
from datetime import UTC, timedelta
from typing import Any

from outlast.console.request import Request, route
from outlast.engine.workflow import Json
from outlast.wire import BudgetPage, UsageTotal

DAYS, TOP = 30, 10


@route("GET /spend")
def show_spend(request: Request) -> Json:
    assert request.key
    tenant = request.key.tenant or request.query.get("tenant")
    since = request.now.astimezone(UTC).date() - timedelta(DAYS - 1)
    groupings: tuple[Any, ...] = ("day", "tenant", "model")
    totals = {by: list(request.api.usage([by], tenant=tenant, since=since)) for by in groupings}
    is_priced = any(total.cost_usd_micros for total in totals["day"])
    unit = request.query.get("unit") or ("cost" if is_priced else "tokens")

    def amounts(by: str) -> Counter[object]:
        return Counter({getattr(total, by): _amount(total, unit) for total in totals[by]})

    own = request.get(BudgetPage, "/v1/budgets", tenant=tenant, limit=100).budgets
    budgets: list[tuple[str, object]] = [
        (f"{each.tenant or tenant or 'Each tenant'}, a {each.per}", each) for each in own
    ]
    if request.has_role("operator") and not tenant:
        budgets += [(f"The mesh {mesh.mesh}", mesh.budget) for mesh in request.api.meshes() if mesh.budget]
    caps = [each.cost_usd_micros if unit == "cost" else each.tokens for each in own if tenant and each.per == "day"]
    by_day = amounts("day")
    return request.render(
        "spend",
        unit=unit,
        days={day: by_day[day] for day in (since + timedelta(n) for n in range(DAYS))},
        groups={by: amounts(by).most_common(TOP) for by in ("tenant", "model")},
        unpriced=sum(total.unpriced for total in totals["day"]),
        daily_cap=caps[0] if caps else None,
        budgets=budgets,
    )


def _amount(total: UsageTotal, unit: str) -> int:
    return (total.cost_usd_micros or 0) if unit == "cost" else total.input_tokens + total.output_tokens
