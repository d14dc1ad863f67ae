"""A kernel as numbers: how much work it does, its shape, and how cold its data is."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.kernels.fusion import Kernel
from latency_tables.kernels.geometry import Geometry, geometry
from latency_tables.models.graph import ModelGraph

# What a family's linear estimate is made of.
_TERMS = (
    "calls", "macs", "reads", "writes", "weights", "macs in 16s", "macs in 64s", "edge macs",
    "macs of one tap", "patches", "lines", "clamped", "curved", "summed",
)  # fmt: skip
_LIMITED = ("work", "batch", "kernel height", "kernel width", "stride", "dilation")
FEATURES = (
    *_TERMS, *_LIMITED,
    "in channels", "out channels", "groups", "height", "width", "out height", "out width",
    "pixels", "out pixels", "all in channels", "all out channels", "in channels % 16",
    "out channels % 16", "out channels % 64", "out width % 6", "out width % 3", "out pixels % 6",
    "out pixels % 16", "twos in in channels", "twos in out channels", "twos in pixels",
    "twos in width", "edge share", "padding waste", "inputs", "smallest input", "fused nodes",
    "fused kind", "reads blocked", "input's age",
    "weights between uses", "traffic between uses", "macs between uses", "largest tensor",
    "footprint",
)  # fmt: skip
TERMS, LIMITED = slice(0, len(_TERMS)), slice(len(_TERMS), len(_TERMS) + len(_LIMITED))
REUSE = slice(FEATURES.index("weights between uses"), len(FEATURES))
MACS, READS, WRITES, WEIGHTS, WORK = map(FEATURES.index, (*_TERMS[1:5], "work"))

# Nodes that may be fused into a kernel, by what they add: a pass that clamps, or a curve.
_CLAMPS, _CURVES = ("Clip", "LeakyRelu", "HardSigmoid", "HardSwish"), ("Sigmoid", "Tanh")
_FUSED_KINDS = {kind: rank for rank, kind in enumerate(("Relu", *_CLAMPS, *_CURVES), 1)}


class Described(NamedTuple):
    families: list[str]
    features: Floats  # kernels x FEATURES; NaN where a shape depends on the data


def describe(graph: ModelGraph, kernels: list[Kernel], whole: Floats | None = None) -> Described:
    """`whole` are the `REUSE` features of a net that `graph` is one block of."""
    families, rows = [], np.full((len(kernels), len(FEATURES)), np.nan)
    touched, made_at = 0.0, dict.fromkeys(graph.inputs.values(), 0.0)
    users = defaultdict(list)  # of each kernel's largest weights
    for at, kernel in enumerate(kernels):
        family, shape = geometry(graph, kernel)
        families.append(family)
        if shape:
            row = _row(graph, kernel, shape)
            # How much has passed through the caches since its oldest input was written.
            nodes = [graph.nodes[each] for each in kernel.nodes]
            sources = [t for node in nodes for t in node.inputs] or [kernel.converts or 0]
            age = touched - min(made_at.get(tensor, touched) for tensor in sources)
            touched += sum(row[READS : WEIGHTS + 1])
            made_at |= {tensor: touched for node in nodes for tensor in node.outputs}
            rows[at, : REUSE.start] = [*row, age]
            if row[WEIGHTS]:
                constants = (t for t in sources if graph.tensors[t].constant)
                users[max(constants, key=lambda t: graph.tensors[t].size, default=-at)].append(at)
    rows[:, REUSE] = _reuse(np.nan_to_num(rows), users.values()) if whole is None else whole
    return Described(families, rows)


def _reuse(rows: Floats, sharing: Iterable[list[int]]) -> Floats:
    """What happens between two uses of a kernel's weights: a whole run, unless they are shared."""
    passing = np.column_stack([rows[:, WEIGHTS], rows[:, READS] + rows[:, WRITES], rows[:, MACS]])
    so_far, shared = passing.cumsum(axis=0), [each for each in sharing if len(each) > 1]
    total = passing.sum(axis=0)
    total[0] -= sum(rows[each[1:], WEIGHTS].sum() for each in shared)
    between = np.tile(total, (len(rows), 1))
    for each in shared:
        between[each[1:]] = np.minimum(np.diff(so_far[each], axis=0), total)
    largest = np.full(len(rows), rows[:, WRITES].max(initial=0))
    return np.column_stack([between, largest, between[:, 0] + 3 * largest])


def _row(graph: ModelGraph, kernel: Kernel, g: Geometry) -> list[float]:
    """The features that depend on no other kernel."""
    waste, wide = (-(-g.lanes // tile) * tile / g.lanes if g.lanes else 1 for tile in (16, 64))
    macs, writes, columns = g.macs, g.writes, max(g.out_size[1], 1)
    edge = min((g.window[1] - 1) * g.dilation / g.stride / columns, 1)
    cin, cout = (channels * g.groups for channels in g.channels)
    pixels, out_pixels = prod(g.size), prod(g.out_size)
    fused = [graph.nodes[at] for at in kernel.nodes if at != kernel.main]
    kinds = {node.kind for node in fused}
    sums = any(node.kind == "Add" and len(graph.variables(node)) > 1 for node in fused)
    smallest = min(tensor.size for tensor in (*g.sources, *g.constants))
    return [
        1, macs, g.reads, writes, g.weights, macs * waste, macs * wide, macs * edge,
        macs / prod(g.window), macs / max(g.channels[1], 1), writes / columns,
        writes * bool(kinds.intersection(_CLAMPS)), writes * bool(kinds.intersection(_CURVES)),
        writes * sums,
        macs + g.reads + writes + g.weights, g.batch, *g.window, g.stride, g.dilation,
        *g.channels, g.groups, *g.size, *g.out_size,
        pixels, out_pixels, cin, cout, cin % 16,
        cout % 16, (cout - 1) % 64, columns % 6, columns % 3, out_pixels % 6,
        out_pixels % 16, *(n & -n for n in (cin, cout, pixels, g.size[1])),
        edge, waste, len(g.sources), smallest / max(writes, 1), len(fused),
        max((_FUSED_KINDS.get(kind, 0) for kind in kinds), default=0), kernel.reads_blocked,
    ]  # fmt: skip
