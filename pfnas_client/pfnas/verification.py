"""Keeps the promise of a budget: it measures the winners, and replaces those that overshoot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latency_tables.errors import InputError
from pfnas_client.pfnas.frontier import Frontier
from pfnas_client.results import Latency
from pfnas_client.search.triplets import Triplets
from pfnas_client.search.winners import Winner

Measure = Callable[[list[str]], Sequence[Latency]]
"""Measures archs now, and returns a result for each, as `Client.benchmark` does."""

DISTURBED = "other programs disturbed the measurement; try again when the device is idle"

_MAX_ROUNDS = 6
_MARGIN = 0.99  # A replacement is aimed this much lower still.
_MEASURED_KEYS = ("latency_ms", "low_ms", "high_ms", "source")


def verified(
    frontier: Frontier, measure: Measure, budgets: Sequence[float] | None = None
) -> list[Winner]:
    """Returns, for each budget, a net whose measured interval lies within it.

    A measurement that was disturbed proves nothing, so its net is measured again. A budget that
    no net is shown to meet gets a result with an `error`, and no arch.
    """
    if frontier.cost.kind != "latency":
        raise InputError(f"only a latency budget can be measured, not one in {frontier.cost.unit}")
    attempts = [_Attempt(frontier, budget, aim_ms=budget) for budget in budgets or frontier.budgets]
    for _ in range(_MAX_ROUNDS):
        unsettled = [attempt for attempt in attempts if not attempt.is_settled]
        if not unsettled:
            break
        picks = [frontier.pick(attempt.aim_ms) for attempt in unsettled]
        archs = [frontier.cost.space.texts(pick.nets)[0] for pick in picks]
        for attempt, pick, measurement in zip(unsettled, picks, measure(archs), strict=True):
            attempt.judge(pick, measurement)
    return [attempt.result() for attempt in attempts]


@dataclass
class _Attempt:
    """The state of the hunt for a net that meets one budget on the device."""

    frontier: Frontier
    budget_ms: float
    aim_ms: float
    """The budget to ask the frontier for. It falls each time that a net overshoots."""
    replaced: int = 0
    is_settled: bool = False
    winner: Winner | None = None
    problem: str = ""

    def judge(self, pick: Triplets, measurement: Latency) -> None:
        """Accepts the net, or else prepares the next try."""
        upper_ms = measurement["high_ms"] or measurement["latency_ms"]
        if measurement.get("disturbed"):
            self.problem = DISTURBED
        elif upper_ms and upper_ms <= self.budget_ms:
            figures = {key: measurement.get(key) for key in _MEASURED_KEYS}
            described = self.frontier.describe(pick, self.budget_ms)
            self.winner, self.is_settled = described | figures | {"replaced": self.replaced}, True
        else:
            self.problem = measurement.get("error") or (
                f"the last one tried took up to {upper_ms:.4g} ms"
            )
            self._aim_below(pick, self.budget_ms / upper_ms if upper_ms else 1)

    def result(self) -> Winner:
        """Returns the winner, or else a result that says why there is none."""
        return self.winner or {
            "arch": None,
            "latency_ms": None,
            "accuracy": None,
            "budget_ms": self.budget_ms,
            "error": f"no measured net met {self.budget_ms:g} ms: {self.problem}",
        }

    def _aim_below(self, pick: Triplets, factor: float) -> None:
        tried_ms, lowest_ms = float(pick.cost[0]), self.frontier.cost.lowest
        self.frontier.forget(pick)
        self.replaced += 1
        self.aim_ms = max(lowest_ms, _MARGIN * tried_ms * factor)
        self.is_settled = tried_ms <= lowest_ms
