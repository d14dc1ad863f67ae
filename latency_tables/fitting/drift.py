"""How a device's pace may have wandered while it was measured."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from latency_tables.base.arrays import Floats
from latency_tables.fitting.traits import Matrix

_VISITS_PER_KNOT = 3
_MAX_KNOTS = 240
_SITTING_SD = 0.3  # an earlier sitting may have run at any pace


class Drift:
    """A curve through visits in their order, which averages zero over the latest sitting."""

    def __init__(self, sitting: NDArray[np.intp]) -> None:
        count = len(sitting)
        self.current = sitting == sitting[-1]
        knots = min(count // _VISITS_PER_KNOT + 2, _MAX_KNOTS)
        left, part = np.divmod(np.arange(count) * (knots - 1) / count, 1)
        where = (np.tile(np.arange(count), 2), np.append(left, left + 1).astype(np.intp))
        self.tents = Matrix((np.append(1 - part, part), where), (count, knots))
        centre = self.current @ self.tents / self.current.sum()
        jitter, wander = np.eye(knots), np.tri(knots) / np.sqrt(knots)
        self.walks: list[Floats] = [walk - centre @ walk for walk in (jitter, wander)]
        earlier = np.unique(sitting[~self.current])
        rows = np.flatnonzero(~self.current)
        columns = np.searchsorted(earlier, sitting[rows])
        offsets = (np.full(len(rows), _SITTING_SD), (rows, columns))
        self.offsets = Matrix(sparse.coo_array(offsets, (count, len(earlier))))

    def curves(self, weights_per_ms: Floats) -> list[Matrix]:
        """One slows all nets alike. The other is a contested cache, which slows them by weights."""
        exposure = np.minimum(weights_per_ms / max(weights_per_ms.mean(), 1e-300) - 1, 2)
        return [self.tents, Matrix(self.tents.multiply(exposure[:, None]))]

    def pace(self, found: Floats) -> Floats:
        """At each visit, for a typical net, from the fitted knots and offsets."""
        knots = self.tents.shape[1]
        pace: Floats = np.exp(self.tents @ found[:knots] + self.offsets @ found[2 * knots :])
        return pace


def is_sorted(ms: Floats) -> bool:
    """Whether rows were put in order of latency, wholly or in runs, so that order is not time."""
    steps = np.sign(np.diff(ms))
    return bool(abs(steps.sum()) > 0.5 * np.abs(steps).sum())
