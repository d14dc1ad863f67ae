"""What can be said of each row before anything is timed: its work, and which rows resemble it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from math import log, prod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from latency_tables.base.arrays import Floats
from latency_tables.network import ops
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.network.graph import Block
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.layout import Layout

Matrix = sparse.csr_array
K = TypeVar("K")

TERMS = ("dense MACs", "depthwise MACs", "activations", "params", "blocks", "net", "ops", "groups")
_TYPICAL_NETS = 512


class Traits:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        blocks = [make_block(recipe) for recipe in layout.recipes]
        self.typical = self.usage(layout.space.sample_encoded(_TYPICAL_NETS, seed=0))
        self.frequency: Floats = self.typical.mean(axis=0)

        kernels, work = _matrix(map(_work, blocks))
        by_measure = {
            measure: np.array([key[0] == measure for key in kernels], dtype=float)
            for measure in {key[0] for key in kernels} | set(TERMS[:2])
        }
        dense, depthwise = (work @ by_measure[measure] for measure in TERMS[:2])
        self.macs: Floats = dense + depthwise
        # Every net has one first block, so a cost per net can live in those rows.
        self.first = np.isin(np.arange(len(blocks)), layout.slots[0].rows)
        sizes = [(block.counts.activations, block.counts.params, 1) for block in blocks]
        # A GPU at batch 1 pays for each launch, and launches a grouped convolution in parts.
        launches = [(len(block.nodes), _grouped(block)) for block in blocks]
        self.terms: Floats = np.column_stack([dense, depthwise, sizes, self.first, launches])
        self.params: Floats = self.terms[:, TERMS.index("params")]

        # Each kind of kernel, as its share of a typical net's work of that sort.
        per_net = self.frequency @ work
        totals = sum(mask * (per_net @ mask) for mask in by_measure.values())
        shares = work @ sparse.diags_array(1 / np.maximum(totals, 1))
        # A runtime may treat a kind specially, or only at one stride.
        kinds, pooling = _matrix({key[:2]: 1.0} for key in kernels)
        self.kernel_shares = Matrix(sparse.hstack([shares, shares @ pooling]))
        self._kinds = Matrix(work @ pooling)[
            :, [at for at, k in enumerate(kinds) if "MACs" in k[0]]
        ]

        self.kin: dict[str, Matrix] = {
            name: _matrix(map(relation, layout.recipes))[1] for name, relation in _KIN.items()
        }

    def usage(self, nets: Encoded) -> Matrix:
        """Nets x rows: how often each net holds each block."""
        rows = self.layout.rows_of(nets)
        at = np.nonzero(rows >= 0)
        return Matrix(
            (np.ones(len(at[0])), (at[0], rows[at])), (len(nets), len(self.layout.recipes))
        )

    def unseen(self, measured: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Rows with a kind of kernel that no measured row has. Cliffs make those anyone's guess."""
        unseen: NDArray[np.bool_] = self._kinds @ (measured @ self._kinds == 0) > 0
        return unseen


def _grouped(block: Block) -> int:
    convs = ((node.op, x) for node, x, _ in block.walk() if isinstance(node.op, ops.Conv))
    return sum(op.groups > 1 and not op.is_depthwise(x) for op, x in convs)


def _work(block: Block) -> Counter[tuple[str, Hashable, Hashable]]:
    """Amounts by (what is counted, kind of kernel, stride)."""
    work: Counter[tuple[str, Hashable, Hashable]] = Counter()
    for node, x, y in block.walk():
        op, stride = node.op, getattr(node.op, "stride", None)
        if isinstance(op, ops.BatchNorm | ops.Flatten):
            continue
        kind: Hashable = op if isinstance(op, ops.Activation) else type(op).__name__
        if isinstance(op, ops.Conv):
            kind = (op.is_depthwise(x), op.kernel, op.groups > 1)
        if macs := op.macs(x):
            depthwise = isinstance(op, ops.Conv) and op.is_depthwise(x)
            work[TERMS[depthwise], kind, stride] += macs
        work["elements", kind, stride] += prod(x) + prod(y)
        work["calls", kind, stride] += 1
    return work


def _matrix(rows: Iterable[Mapping[K, float]]) -> tuple[list[K], Matrix]:
    columns: defaultdict[K, int] = defaultdict(lambda: len(columns))
    starts = [0]
    indices: list[int] = []
    values: list[float] = []
    for row in rows:
        indices += [columns[key] for key in row]
        values += row.values()
        starts.append(len(indices))
    shape = (len(starts) - 1, len(columns))
    return list(columns), Matrix(
        (np.array(values, dtype=float), np.array(indices), np.array(starts)), shape
    )


def _any_size(recipe: Recipe) -> dict[Hashable, float]:
    """The same block, and the same layer, on images of any size."""
    layer = (recipe.block, recipe.input[0], dict(recipe.params).get("out"))
    shared = {(layer, param): len(recipe.params) ** -0.5 for param in recipe.params}
    return dict([*shared.items(), ((layer, recipe.params), 1.0), (layer, 1.0)])


def _trend(recipe: Recipe) -> dict[Hashable, float]:
    """As `_any_size`, but fading as the sizes differ: a tent over half-octaves of the side."""
    step, part = divmod(2 * log(recipe.input[-1], 2), 1)
    tent = {step: 1 - part, step + 1: part}
    return {
        (k, at): v * height for k, v in _any_size(recipe).items() for at, height in tent.items()
    }


def _same_size(recipe: Recipe) -> dict[Hashable, float]:
    """Blocks on images of one size, where tiles and padding fall alike."""
    shared = {(recipe.input, param): len(recipe.params) ** -0.5 for param in recipe.params}
    return dict([*shared.items(), (recipe.input[1:], 1.0), (recipe.input, 1.0)])


_KIN = {
    "any size": _any_size,
    "trend": _trend,
    "same size": _same_size,
    "own": lambda recipe: {recipe: 1.0},
}
