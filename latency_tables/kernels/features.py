"""A kernel as numbers: which family it belongs to, how much work it does, and its shape."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from latency_tables.kernels.fusion import Kernel
from latency_tables.models.graph import Dims, ModelGraph, Node, Tensor
from latency_tables.table import Floats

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

_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "FULLY_CONNECTED", "BATCH_MATMUL")
_LOOKUPS = ("Gather", "GatherND", "GatherElements", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")
_VIEWS = ("Flatten", "Squeeze", "Unsqueeze")  # which run as Reshape does
# Nodes that may be fused into a kernel, by what they add: a pass that clamps, or a curve.
_CLAMPS, _CURVES = ("Clip", "LeakyRelu", "HardSigmoid", "HardSwish"), ("Sigmoid", "Tanh")
_FUSED_KINDS = {kind: rank for rank, kind in enumerate(("Relu", *_CLAMPS, *_CURVES), 1)}
_RECURRENT = ("LSTM", "GRU", "RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM")


class Described(NamedTuple):
    families: list[str]
    features: Floats  # kernels x FEATURES; NaN where a shape depends on the data


def describe(graph: ModelGraph, kernels: list[Kernel], whole: Floats | None = None) -> Described:
    """`whole` are the `REUSE` features of a net that `graph` is one block of."""
    families, rows = [], np.full((len(kernels), len(FEATURES)), np.nan)
    touched, made_at = 0.0, dict.fromkeys(graph.inputs.values(), 0.0)
    users = defaultdict(list)  # of each kernel's largest weights
    for at, kernel in enumerate(kernels):
        family, row = _one(graph, kernel)
        families.append(family)
        if row:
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


def does_arithmetic(node: Node) -> bool:
    return "groups" in node.settings or node.kind in _PRODUCTS


def _image(shape: Dims, channels_last: bool) -> Dims:
    """Any shape as batch, channels, height and width."""
    if len(shape) < 3:
        return prod(shape[:-1]), prod(shape[-1:]), 1, 1
    channels, sides = (shape[-1], shape[1:-1]) if channels_last else (shape[1], shape[2:])
    return shape[0], channels, prod(sides[:-1]), sides[-1]


def _moves(shape: Dims, order: list[int]) -> tuple[list[int], Dims]:
    """A transposition with its axes of one left out, and those that travel together joined."""
    kept = [axis for axis in order if shape[axis] > 1]
    ranks = [sorted(kept).index(axis) for axis in kept]
    starts = [at for at, rank in enumerate(ranks) if not at or rank != ranks[at - 1] + 1]
    sizes = [prod(shape[a] for a in kept[low:high]) for low, high in pairwise([*starts, len(kept)])]
    heads = [ranks[start] for start in starts]
    return [sorted(heads).index(head) for head in heads], tuple(sizes)


def _one(graph: ModelGraph, kernel: Kernel) -> tuple[str, list[float] | None]:
    node, last = graph.nodes[kernel.main], graph.format == "tflite"
    settings = node.settings if kernel.converts is None else {}
    if kernel.converts is None:
        sources = [graph.tensors[t] for t in graph.variables(node) or node.inputs]
        constants = [graph.tensors[t] for t in node.inputs if graph.tensors[t].constant]
        results = [graph.tensors[t] for t in node.outputs]
        if node.kind in ("Conv", "Gemm", "MatMul") and len(node.inputs) > 1:
            # Quantised weights reach it through a node of their own.
            feeder = graph.producer.get(node.inputs[1])
            if feeder is not None and not graph.variables(graph.nodes[feeder]):
                constants = [graph.tensors[t] for t in graph.nodes[feeder].inputs]
                sources = sources[:1]
    else:
        sources, constants, results = [graph.tensors[kernel.converts]], [], []
    results = results or sources
    operands = sources + constants
    if not sources or any(tensor.shape is None for tensor in operands + results):
        return kernel.name, None
    kind = node.kind if kernel.converts is None else ""
    x, y = sources[0].shape or (), results[0].shape or ()
    reads, writes = (sum(tensor.size for tensor in each) for each in (sources, results))
    weights = sum(tensor.size for tensor in constants)
    (batch, cin, height, width), (_, cout, rows, columns) = _image(x, last), _image(y, last)
    words, window, groups, macs, lanes = [], (1, 1, 1, 1), 1, 0, 0

    if "groups" in settings:
        size, groups = [1, *settings["kernel"]], max(settings["groups"], 1)
        window = (prod(size[:-1]), size[-1], max(settings["stride"], default=1),
                  max(settings["dilation"], default=1))  # fmt: skip
        cin, cout, reverse = max(cin // groups, 1), max(cout // groups, 1), "trans" in kind.lower()
        macs = (reads * cout if reverse else writes * cin) * prod(size)
        lanes = groups if cin == cout == 1 else cout
        if weights:
            words.append("depthwise" if cin == 1 < groups else "grouped" if groups > 1 else
                         "1x1" if prod(size) == 1 else "dense")  # fmt: skip
        words += [f"{len(x) - 2}D"] * (len(x) > 4)
    elif kind in _PRODUCTS:
        lanes = cout = y[-1] if y else 1
        cin = (constants[0].shape or (1,))[-1] if kind == "FULLY_CONNECTED" else x[-1]
        cin = x[0] if settings.get("mode", "0").startswith("1") else cin
        height = rows = 1 if weights else prod(y[:-2])
        width = columns = max(writes // max(cout * rows, 1), 1)
        batch, macs = 1, writes * cin
        words.append("of two inputs" if not weights else "of a vector" if width == 1 else "")
    elif kind in _RECURRENT:
        batch, macs = 1, weights * prod(x[:-1])
    else:
        batch = 1
        if "order" in settings and len(settings["order"]) == len(x):
            order, sizes = _moves(x, settings["order"])
            moved = "in rows" if order[-1:] == [len(order) - 1] else "in single elements"
            words += ["that moves nothing" if len(order) < 2 else moved] * (
                "nchwc" not in kernel.name
            )
            cin, cout, height, width = (*sizes, 1)[0], *(1, 1, 1, *sizes)[-3:][::-1]
        elif axes := settings.get("axes"):
            height, width = prod(x[: axes[0]]), prod(x[axes[-1] + 1 :])
            cin = prod(x[axes[0] : axes[-1] + 1])
            is_reduction = (writes < reads and kind not in (*_LOOKUPS, "Split")) or "Soft" in kind
            words += ["of inner axes" if width == 1 else "of outer axes"] * is_reduction
        if kind in _LOOKUPS:  # it touches only the rows that it is asked for
            reads, weights, sources, constants = writes, 0, results, []
    words.append(settings.get("mode", "") if kind != "Gemm" else "")
    words.append(_precision(sources, constants, results))

    pixels, out_pixels = height * width, rows * columns
    waste, wide = (-(-lanes // tile) * tile / lanes if lanes else 1 for tile in (16, 64))
    edge = min((window[1] - 1) * window[3] / window[2] / max(columns, 1), 1)
    tap = macs / (window[0] * window[1])
    fused = [graph.nodes[each] for each in kernel.nodes if each != kernel.main]
    kinds = [each.kind for each in fused]
    name = "Reshape" if kernel.name in _VIEWS else kernel.name.removeprefix("Fused")
    return " ".join([name, *filter(None, words)]), [
        1, macs, reads, writes, weights, macs * waste, macs * wide, macs * edge,
        tap, macs / max(cout, 1), writes / max(columns, 1),
        writes * any(k in _CLAMPS for k in kinds), writes * any(k in _CURVES for k in kinds),
        writes * any(len(graph.variables(each)) > 1 and each.kind == "Add" for each in fused),
        macs + reads + writes + weights, batch, *window,
        cin, cout, groups, height, width, rows, columns,
        pixels, out_pixels, cin * groups, cout * groups, cin * groups % 16,
        cout * groups % 16, (cout * groups - 1) % 64, columns % 6, columns % 3, out_pixels % 6,
        out_pixels % 16, *(n & -n for n in (cin * groups, cout * groups, pixels, width)),
        edge, waste, len(sources), min(t.size for t in operands) / max(writes, 1), len(fused),
        max((_FUSED_KINDS.get(k, 0) for k in kinds), default=0), kernel.reads_blocked,
    ]  # fmt: skip


def _precision(sources: list[Tensor], constants: list[Tensor], results: list[Tensor]) -> str:
    """Nothing for fp32 throughout."""
    largest = max(constants, key=lambda tensor: tensor.size, default=None)
    weights = [largest] if largest and largest.size > 64 else []
    dtypes = [
        tensor.dtype.replace("float32", "float") for tensor in (sources[0], *weights, results[0])
    ]
    return "" if set(dtypes) == {"float"} else f"({', '.join(dict.fromkeys(dtypes))})"
