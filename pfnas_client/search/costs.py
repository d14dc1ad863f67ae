"""c(α): what a budget limits."""

from functools import cached_property

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, listing
from latency_tables.network.graph import Counts
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.counting import Counter
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table

# kind: (unit, the count it is made of, the factor from that count to the unit)
KINDS = {
    "latency": ("ms", None, 1.0),
    "macs": ("million MACs", "macs", 1e-6),
    "memory": ("MB", "peak_activations", 4e-6),  # of fp32 activations alive at once
    "params": ("parameters", "params", 1.0),
    "cnas_macs": ("MACs", "cnas_macs", 1.0),
    "activations": ("activations", "activations", 1.0),
}


class Cost:
    """Latency is the top of the table's interval. A net that needs a missing row costs infinity."""

    def __init__(self, space: Space, table: Table | None, kind: str = "latency") -> None:
        if kind not in KINDS:
            raise InputError(f"unknown kind of budget {kind!r}; there are {listing(KINDS)}")
        if kind == "latency" and table is None:
            raise InputError(f"a latency budget needs a table: latlab build {space.name} -o FILE")
        for resolution in space.resolutions if table else ():
            if table and resolution not in table.space.resolutions:
                raise table.layout.uncovered(resolution)
        self.space, self.table, self.kind = space, table, kind
        self.unit, self._count, self._factor = KINDS[kind]

    @cached_property
    def counts(self) -> Counter:
        return Counter(lay_out(self.space))

    def __call__(self, nets: Encoded) -> Floats:
        if self._count or self.table is None:
            column = Counts._fields.index(str(self._count))
            return np.asarray(self.counts(nets)[:, column] * self._factor)
        ms = self.table.priced(nets)
        factors = self.table.interval_factors(nets, ms)
        upper = ms if factors is None else ms * factors
        return np.nan_to_num(upper, nan=np.inf)

    def sample(self, count: int, rng: np.random.Generator) -> Encoded:
        """Random nets that have a cost. Those that need a missing row are moved towards one."""
        nets = self.space.sample_encoded(count, rng)
        while len(holed := np.flatnonzero(np.isinf(self(nets)))):
            mended = rng.random(nets[holed].shape) < 0.2
            nets[holed] = np.where(mended, self.ends[rng.integers(2, size=len(holed))], nets[holed])
        return nets

    @cached_property
    def ends(self) -> Encoded:
        """The cheapest and the dearest net, found by changing one choice at a time."""
        space = self.space
        corners = space.encode([space.smallest(), space.largest()])
        starts = np.vstack([corners, space.sample_encoded(2000, 0)])
        if not len(starts := starts[np.isfinite(self(starts))]):
            raise InputError("this table has too many missing rows to search with")
        options = [*map(range, space.choices.sizes), space.resolutions]
        columns, values = np.array([(at, v) for at, each in enumerate(options) for v in each]).T
        ends = []
        for sign in (1, -1):
            nets, best = starts, np.inf
            while (scores := np.nan_to_num(sign * self(nets), neginf=np.inf)).min() < best:
                best, net = scores.min(), nets[scores.argmin()]
                nets = np.tile(net, (len(columns), 1))
                nets[np.arange(len(columns)), columns] = values
            ends.append(net)
        return np.array(ends)

    def require_reachable(self, budgets: list[float]) -> None:
        low, high = self(self.ends)
        bounded = self.kind == "latency" and self.table and self.table.heading.interval
        for budget in budgets:
            if not low <= budget < np.inf:
                raise InputError(
                    f"no net meets a budget of {budget:g} {self.unit}: {self.space.name} runs from "
                    f"{low:.4g} to {high:.4g}{' at the top of the 95% interval' if bounded else ''}"
                )
