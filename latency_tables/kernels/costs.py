"""Predicts what the kernels of one family cost.

For a kernel with the features x, the cost in milliseconds is

    cost(x) = (sum over the linear terms t of  terms[t] * x[t]) * exp(trees(x)) - OFFSET_MS

The linear part, whose coefficients are never negative, carries the cost to sizes that were not
measured. The boosted trees correct it by a factor, and so capture cliffs: a width that does not
fill the vector units, or a tensor that no longer fits in a cache.
"""

from dataclasses import dataclass, field

import numpy as np

from latency_tables.base.arrays import Flags, Floats
from latency_tables.errors import excerpt
from latency_tables.kernels.features import columns_of
from latency_tables.kernels.trees import Forest, Trees

OFFSET_MS = 0.002
"""Costs are fitted by relative error with this added, so that tiny kernels' noise counts little."""
WORK_HEADROOM = 16
"""A kernel has a price up to this many times the most work that was measured in its family."""

_LEAST_MS = 0.0001  # Nothing that runs is free.
_MOST_LOG_CORRECTION = 5
_MOST_RELATIVE_SD = 10


@dataclass(frozen=True, kw_only=True)
class FamilyCost:
    """The cost of one kernel family, as a table file holds it. Features are given by name."""

    family: str
    measured: int
    """How many kernels it was fitted to."""
    relative_sd: float
    """The standard deviation of its error on one kernel, as a fraction of the price."""
    limits: dict[str, float]
    """A kernel has no price if one of these features is above its limit."""
    terms: dict[str, float]
    """The milliseconds for each unit of a feature."""
    trees: Trees = field(default_factory=Trees)
    covered: bool = False
    """Whether it rests on only a few kernels, such as those of a model given to --cover."""

    def __post_init__(self) -> None:
        is_sound = (
            "work" in self.limits
            and self.terms.get("calls", 0) > 0
            and min(*self.limits.values(), *self.terms.values()) >= 0
            and 0 <= self.relative_sd < _MOST_RELATIVE_SD
        )
        if not is_sound:
            raise ValueError(f"its costs of {excerpt(self.family)} are malformed")


class CostModel:
    """A family's cost, bound by name to the columns that its features have today.

    The methods take rows of a `KernelFeatures.values`.
    """

    def __init__(self, cost: FamilyCost) -> None:
        """Raises a ValueError if the cost is malformed or needs an unknown feature."""
        self.relative_sd = cost.relative_sd
        self.limited_features = list(cost.limits)
        self._limits = np.array(list(cost.limits.values()))
        self._limit_columns = columns_of(cost.limits)
        self._coefficients = np.array(list(cost.terms.values()))
        self._term_columns = columns_of(cost.terms)
        self._forest = Forest(cost.trees)

    def over_limits(self, values: Floats, work_factor: float = 1) -> Flags:
        """Flags, for each kernel and each of `limited_features`, whether it is over the limit.

        The kernels are judged as if they did `work_factor` times their work.
        """
        limits = self._limits.copy()
        limits[self.limited_features.index("work")] /= work_factor
        return np.asarray(values[:, self._limit_columns] > limits)

    def ms(self, values: Floats) -> Floats:
        """Returns the cost of each kernel."""
        linear_ms = values[:, self._term_columns] @ self._coefficients
        log_factor = self._forest.predict(values).clip(-_MOST_LOG_CORRECTION, _MOST_LOG_CORRECTION)
        return np.asarray(np.maximum(linear_ms * np.exp(log_factor) - OFFSET_MS, _LEAST_MS))
