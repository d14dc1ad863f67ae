"""What the kernels of one family cost: a linear estimate, and boosted trees that correct it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Floats
from latency_tables.kernels.features import FEATURES, LIMITED, TERMS

MAX_DEPTH = 12
WORK_REACH = 16  # how many times the most work measured a kernel may do
# Costs are fitted in logs, with this added so that the tiniest kernels' noise counts for little.
OFFSET_MS = 0.002
_LEAST_MS = 0.0001  # nothing that runs is free
_AT_ONCE = 256  # kernels, whose paths through every tree fit in the cache


@dataclass(frozen=True, eq=False)
class Cost:
    """`row` is the family's entry in a table file."""

    row: dict[str, Any]

    @cached_property
    def _forest(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats, NDArray[np.intp]]:
        """Every tree's nodes in one list. A split's children are `left` and the one after it."""
        trees = self.row["trees"]
        roots, feature, left = (np.array(trees[k], np.intp) for k in ("roots", "feature", "left"))
        return roots, feature, np.array(trees["value"], float), left

    def check(self) -> None:
        roots, feature, value, left = self._forest
        numbers = np.array([*self.row["terms"], *self.row["limits"], self.row["sd"]], float)
        splits = np.flatnonzero(feature >= 0)
        if not (
            len(numbers) == LIMITED.stop + 1
            and len(feature) == len(value) == len(left)
            and np.isfinite([numbers.sum(), value.sum()]).all()
            and numbers.min() >= 0 < numbers[0]
            and ((roots >= 0) & (roots < len(feature))).all()
            and (feature < len(FEATURES)).all()
            and ((left[splits] > splits) & (left[splits] + 1 < len(feature))).all()
        ):
            raise ValueError(f"its costs of {self.row['kernel']} are malformed")

    def excess(self, features: Floats, room: float = 1) -> NDArray[np.bool_]:
        """Kernels x limited features: which lie too far beyond what was measured."""
        limits = np.array(self.row["limits"], float)
        limits[0] /= room
        beyond: NDArray[np.bool_] = features[:, LIMITED] > limits
        return beyond

    def ms(self, features: Floats) -> Floats:
        parts = np.array_split(features, len(features) // _AT_ONCE + 1)
        ms: Floats = np.maximum(
            np.concatenate(list(map(self._fitted, parts))) - OFFSET_MS, _LEAST_MS
        )
        return ms

    def _fitted(self, features: Floats) -> Floats:
        roots, feature, value, left = self._forest
        at = np.tile(roots, (len(features), 1))
        starts = np.arange(len(features))[:, None] * features.shape[1]
        for _ in range(MAX_DEPTH):
            if not (splits := (asked := feature[at]) >= 0).any():
                break
            at = np.where(splits, left[at] + (features.take(starts + asked) > value[at]), at)
        correction = np.exp(np.clip(value[at].sum(axis=1), -5, 5))
        ms: Floats = features[:, TERMS] @ self.row["terms"] * correction
        return ms
