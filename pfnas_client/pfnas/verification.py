"""A budget is a promise: winners are measured, and those that overshoot are replaced."""

from collections.abc import Callable, Sequence
from typing import Any

from latency_tables.errors import InputError
from pfnas_client.pfnas.frontier import Frontier, Result

# Measures archs now, and gives what `Client.benchmark` gives.
Measure = Callable[[list[str]], list[dict[str, Any]]]

_ROUNDS = 6


def verified(
    frontier: Frontier, measure: Measure, budgets: Sequence[float] | None = None
) -> list[Result]:
    """A budget that no measured net meets gets an `error`, and no arch."""
    cost = frontier.cost
    if cost.kind != "latency":
        raise InputError(f"only a latency budget can be measured, not one in {cost.unit}")
    budgets, cheapest = budgets or frontier.budgets, float(cost(cost.ends)[0])
    aims, results = dict(enumerate(budgets)), {}
    for attempt in range(_ROUNDS):
        picks = {at: frontier.pick(aim) for at, aim in aims.items()}
        found = {at: frontier.describe(pick, budgets[at]) for at, pick in picks.items()}
        for at, measured in zip(
            found, measure([each["arch"] for each in found.values()]), strict=True
        ):
            upper = measured["high_ms"] or measured["latency_ms"]
            if upper and upper <= budgets[at]:
                figures = {
                    key: measured[key] for key in ("latency_ms", "low_ms", "high_ms", "source")
                }
                results[at] = found[at] | figures | {"replaced": attempt}
                del aims[at]
                continue
            cause = measured.get("error") or f"the last one tried took up to {upper:.4g} ms"
            results[at] = dict.fromkeys(("arch", "latency_ms", "accuracy")) | {
                "budget_ms": budgets[at],
                "error": f"no measured net met {budgets[at]:g} ms: {cause}",
            }
            tried = float(picks[at].cost[0])
            frontier.forget(picks[at])
            aims[at] = max(cheapest, 0.99 * tried * (budgets[at] / upper if upper else 1))
            if tried <= cheapest:
                del aims[at]
        if not aims:
            break
    return [results[at] for at in range(len(budgets))]
