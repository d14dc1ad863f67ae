"""The cost function of a search: the figure of a net that a budget limits."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, listing
from latency_tables.network.graph import Counts
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.counting import Counter
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table


class _Kind(NamedTuple):
    """How one kind of cost is computed."""

    unit: str
    field: str | None = None
    """The field of `Counts` that it is made of. A latency comes from a table instead."""
    factor: float = 1.0
    """Converts the count to the unit."""


_KINDS = {
    "latency": _Kind("ms"),
    "macs": _Kind("million MACs", "macs", 1e-6),
    "memory": _Kind("MB", "peak_activations", 4e-6),  # An fp32 activation takes four bytes.
    "params": _Kind("parameters", "params"),
    "cnas_macs": _Kind("MACs", "cnas_macs"),
    "activations": _Kind("activations", "activations"),
}

_RANDOM_STARTS = 2000
_REPAIRED_SHARE, _MAX_REPAIRS = 0.2, 100


class CostFunction:
    """Gives the cost of encoded nets. A latency is the top of the table's 95% interval.

    A net that the table refuses to price costs infinity, whatever the kind of cost, so that it
    meets no budget.
    """

    def __init__(self, space: Space, table: Table | None, kind: str = "latency") -> None:
        if kind not in _KINDS:
            raise InputError(f"unknown kind of budget {kind!r}; there are {listing(_KINDS)}")
        if kind == "latency" and table is None:
            raise InputError(f"a latency budget needs a table: latlab build {space.name} -o FILE")
        if table:
            uncovered = set(space.resolutions) - set(table.space.resolutions)
            if uncovered:
                raise table.layout.uncovered(min(uncovered))
        self.space, self.table, self.kind = space, table, kind
        self.unit = _KINDS[kind].unit
        self.is_upper_bound = bool(kind == "latency" and table and table.heading.interval)
        """Whether the cost is the top of an interval, and not the figure itself."""

    def __call__(self, nets: Encoded) -> Floats:
        if self.table is None:
            return self._counted(nets)
        ms = self.table.priced(nets)
        if self.kind != "latency":
            return np.where(np.isnan(ms), np.inf, self._counted(nets))
        factors = self.table.interval_factors(nets, ms)
        upper_ms = ms if factors is None else ms * factors
        return np.nan_to_num(upper_ms, nan=np.inf)

    def sample(self, count: int, rng: np.random.Generator) -> Encoded:
        """Returns random nets that all have a finite cost.

        A net that has none takes over some choices of the two `extremes`, until it has one.
        """
        nets = self.space.sample_encoded(count, rng)
        for _ in range(_MAX_REPAIRS):
            refused = np.flatnonzero(np.isinf(self(nets)))
            if not len(refused):
                return nets
            is_replaced = rng.random(nets[refused].shape) < _REPAIRED_SHARE
            donors = self.extremes[rng.integers(2, size=len(refused))]
            nets[refused] = np.where(is_replaced, donors, nets[refused])
        nets[np.isinf(self(nets))] = self.extremes[0]
        return nets

    @cached_property
    def extremes(self) -> Encoded:
        """The cheapest net and then the dearest, among those that have a finite cost."""
        corners = self.space.encode([self.space.smallest(), self.space.largest()])
        starts = np.vstack([corners, self.space.sample_encoded(_RANDOM_STARTS, 0)])
        starts = starts[np.isfinite(self(starts))]
        if not len(starts):
            raise InputError(
                "this table prices too few nets to search with: it has too many missing rows, "
                "or most nets failed on the device"
            )
        return np.array([self._descend(starts, sign) for sign in (1, -1)])

    @cached_property
    def lowest(self) -> float:
        """The cost of the cheapest net."""
        return float(self(self.extremes)[0])

    def require_reachable(self, budgets: Iterable[float]) -> None:
        """Raises an InputError, with the space's range, for a budget that no net meets."""
        low, high = self(self.extremes)
        remark = " at the top of the 95% interval" if self.is_upper_bound else ""
        for budget in budgets:
            if not low <= budget < np.inf:
                raise InputError(
                    f"no net meets a budget of {budget:g} {self.unit}: {self.space.name} runs from "
                    f"{low:.4g} to {high:.4g}{remark}"
                )

    @cached_property
    def _counter(self) -> Counter:
        return Counter(lay_out(self.space))

    def _counted(self, nets: Encoded) -> Floats:
        kind = _KINDS[self.kind]
        column = Counts._fields.index(str(kind.field))
        return np.asarray(self._counter(nets)[:, column] * kind.factor)

    def _descend(self, starts: Encoded, sign: int) -> Encoded:
        """Returns a net at which no single change of a choice lowers `sign` times the cost."""
        options = [*map(range, self.space.choices.sizes), self.space.resolutions]
        changes = [(column, value) for column, values in enumerate(options) for value in values]
        columns, values = np.array(changes).T
        candidates, best, best_score = starts, starts[0], np.inf
        while True:
            costs = self(candidates)
            scores = np.where(np.isfinite(costs), sign * costs, np.inf)
            if scores.min() >= best_score:
                return np.asarray(best)
            best, best_score = candidates[scores.argmin()], scores.min()
            candidates = np.tile(best, (len(changes), 1))
            candidates[np.arange(len(changes)), columns] = values
