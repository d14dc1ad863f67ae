"""Counts the parameters, MACs and activations of many archs at once."""

import numpy as np
from numpy.typing import NDArray

from latency_tables.network.blocks import make_block
from latency_tables.network.graph import Counts
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.layout import Layout, lay_out
from latency_tables.spaces.space import Space

_ARCHS_WORTH_A_LAYOUT = 50  # Fewer than this at one resolution are quicker to count one by one.


class Counter:
    """Counts archs at a layout's resolutions, by adding up the counts of their rows."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        rows = [make_block(recipe).counts for recipe in layout.recipes]
        nothing = [0] * len(Counts._fields)  # This comes last, where the row EMPTY finds it.
        self._columns = np.array([*rows, nothing], np.int64).T.copy()

    def __call__(self, nets: Encoded) -> NDArray[np.int64]:
        """Returns a row for each arch, whose columns are the fields of `Counts`."""
        rows = self._layout.rows_of(nets)
        *additive, peaks = (column[rows] for column in self._columns)
        return np.column_stack([*(counts.sum(axis=1) for counts in additive), peaks.max(axis=1)])


def count_many(space: Space, nets: Encoded) -> NDArray[np.int64]:
    """Returns a row for each arch, at any resolution, whose columns are the fields of `Counts`."""
    counts = np.empty((len(nets), len(Counts._fields)), np.int64)
    for resolution in set(nets[:, -1].tolist()):
        chosen = nets[:, -1] == resolution
        # A layout would export every module, where these archs may need only a few.
        if chosen.sum() < _ARCHS_WORTH_A_LAYOUT or space.exports_on_demand:
            counts[chosen] = [arch.counts for arch in space.decode(nets[chosen])]
        else:
            counts[chosen] = Counter(lay_out(space.at([resolution])))(nets[chosen])
    return counts
