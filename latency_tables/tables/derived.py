"""Prices every block of a space from a kernel table, which gives an ordinary table."""

from functools import cache

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.base.identifiers import digest
from latency_tables.kernels.features import REUSE, Described, describe
from latency_tables.kernels.fusion import fuse
from latency_tables.kernels.pricing import Pricer
from latency_tables.models.loading import graph_of
from latency_tables.network.blocks import make_network
from latency_tables.network.ops import Shape
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_rows import BlockRows, RowUncertainty
from latency_tables.tables.block_table import Table
from latency_tables.tables.heading import Heading, Source

_SAMPLED = 16


def derive_block_table(heading: Heading, pricer: Pricer, model_format: str, space: Space) -> Table:
    """Prices each block of a space with the kernel table that has this heading and pricer."""
    layout, target = lay_out(space, share_rows=False), heading.target
    assert target
    how = model_format, target.batch, target.precision
    resolution_of = np.zeros(len(layout.recipes) + 1, int)
    for slot in layout.slots:
        for resolution, rows in zip(space.resolutions, slot.rows, strict=True):
            resolution_of[rows] = resolution

    @cache
    def typical(resolution: int) -> Floats:
        """How cold a kernel's weights are depends on the whole net, so this one stands in."""
        nets = sorted(space.at([resolution]).sample(_SAMPLED, 0), key=lambda net: net.counts.macs)
        middle = pricer.kernels(graph_of(nets[_SAMPLED // 2].network(), *how))[1]
        return np.asarray(middle.features[:, REUSE].max(axis=0))

    first, last = (set(layout.slots[at].rows.ravel().tolist()) for at in (0, -1))
    blocked: dict[
        tuple[int, Shape], bool
    ] = {}  # the layout in which earlier blocks leave each shape
    parts = []
    for row, recipe in enumerate(layout.recipes):
        network = make_network([recipe])
        graph = graph_of(network, *how, inner=True)
        enters = row not in first and blocked.get((resolution_of[row], network.input), False)
        kernels, states = fuse(graph, pricer.rules.fate, enters, open_ended=row not in last)
        blocked[resolution_of[row], network.output] = states[graph.outputs[0]].blocked
        parts.append(describe(graph, kernels, typical(int(resolution_of[row]))))

    families = [family for part in parts for family in part.families]
    priced = pricer.price(Described(families, np.vstack([part.features for part in parts])))
    row_of = np.repeat(np.arange(len(parts)), [len(part.families) for part in parts])
    row_ms, variance = (
        np.bincount(row_of, each, len(parts)) for each in (priced.ms, (priced.ms * priced.sd) ** 2)
    )
    # A net repeats its blocks, so half of each one's doubt is taken to be shared with the rest.
    half = np.nan_to_num(np.sqrt(variance / 2))
    uncertainty = RowUncertainty(half, half[:, None] / 2)
    unpriced = tuple(sorted(set(priced.missing.values()))[:20])
    # It has no error of its own: the kernel table's was measured on other nets.
    derived = Heading(
        id=digest([heading.id, space.name, space.key, space.resolutions]),
        created=heading.created,
        target=target,
        source=Source(kind="kernels", table=heading.id, unpriced=unpriced),
        interval=heading.interval,
        size_limits=heading.size_limits,
    )
    return Table(derived, BlockRows.of(layout, row_ms.astype(float), uncertainty))
