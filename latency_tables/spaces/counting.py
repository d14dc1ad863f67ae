"""Parameters, MACs and activations of many archs at once."""

import numpy as np
from numpy.typing import NDArray

from latency_tables.network.blocks import make_block
from latency_tables.network.graph import Counts
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.layout import Layout, lay_out
from latency_tables.spaces.space import Space

_WORTH_A_LAYOUT = 50  # archs at one resolution


class Counter:
    """Counts archs at the layout's resolutions. The columns are the fields of `Counts`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        rows = [make_block(recipe).counts for recipe in layout.recipes]
        self._columns = np.array([*rows, [0] * len(Counts._fields)], np.int64).T.copy()

    def __call__(self, nets: Encoded) -> NDArray[np.int64]:
        rows = self._layout.rows_of(nets)
        *summed, peak = (column[rows] for column in self._columns)
        return np.column_stack([*(each.sum(axis=1) for each in summed), peak.max(axis=1)])


def count_many(space: Space, nets: Encoded) -> NDArray[np.int64]:
    counts = np.empty((len(nets), len(Counts._fields)), np.int64)
    for resolution in set(nets[:, -1].tolist()):
        chosen = nets[:, -1] == resolution
        if chosen.sum() < _WORTH_A_LAYOUT:
            counts[chosen] = [arch.counts for arch in space.decode(nets[chosen])]
        else:
            counts[chosen] = Counter(lay_out(space.at([resolution])))(nets[chosen])
    return counts
