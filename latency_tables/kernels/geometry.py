"""Every kernel seen as a window over an image, and the family of kernels that it belongs to."""

from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from math import prod
from typing import Any

from latency_tables.kernels.fusion import Kernel
from latency_tables.models.graph import Dims, ModelGraph, ModelNode, Tensor, spell

_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "FULLY_CONNECTED", "BATCH_MATMUL")
_RECURRENT = ("LSTM", "GRU", "RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_LOOKUPS = ("Gather", "GatherND", "GatherElements", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")
_ELEMENTWISE = ("add", "sub", "mul", "div", "prelu", "pow")
_FAST_TAPS = 25  # past this, XNNPACK has no depthwise kernel and is ten times slower
_VIEWS = {"Flatten": "Reshape", "Squeeze": "Reshape", "Unsqueeze": "Reshape", "SQUEEZE": "RESHAPE",
          "EXPAND_DIMS": "RESHAPE"}  # fmt: skip
# Their cost does not follow the size of their tensors, so each set of shapes is its own family.
_OPAQUE = ("Einsum", "Attention", "If", "Loop", "Scan", "DFT", "STFT", "DeformConv", "IF", "WHILE",
           "CONV_3D", "CONV_3D_TRANSPOSE", "STABLEHLO_COMPOSITE")  # fmt: skip


@dataclass
class Geometry:
    """Channels are those of one group."""

    sources: list[Tensor]
    constants: list[Tensor]
    results: list[Tensor]
    words: list[str] = field(default_factory=list)  # that set its family apart
    batch: int = 1
    channels: tuple[int, int] = (1, 1)  # in and out
    size: tuple[int, int] = (1, 1)
    out_size: tuple[int, int] = (1, 1)
    window: tuple[int, int] = (1, 1)
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    macs: int = 0
    lanes: int = 0  # the length of the axis that vector units work along

    def __post_init__(self) -> None:
        self.reads, self.weights, self.writes = (
            sum(tensor.size for tensor in each)
            for each in (self.sources, self.constants, self.results)
        )


def does_arithmetic(node: ModelNode) -> bool:
    return "groups" in node.settings or node.kind in _PRODUCTS


def geometry(graph: ModelGraph, kernel: Kernel) -> tuple[str, Geometry | None]:
    """Its family, and None in the place of the rest where a shape depends on the data."""
    node = graph.nodes[kernel.main]
    if kernel.converts is not None:
        node = ModelNode(node.name, "", (kernel.converts,), (kernel.converts,), {})
    g = _operands(graph, node)
    if not g.sources or any(t.shape is None for t in (*g.sources, *g.constants, *g.results)):
        return kernel.name, None
    x, y, is_lite = g.sources[0].shape or (), g.results[0].shape or (), graph.format == "tflite"
    (batch, cin, g.size), (_, cout, g.out_size) = _image(x, is_lite), _image(y, is_lite)
    g.channels, settings = (cin, cout), node.settings
    if "groups" in settings:
        g.batch = batch
        _slide(g, node, len(x))
    elif node.kind in _PRODUCTS and x and y:
        _multiply(g, node, x, y)
    elif node.kind in _RECURRENT:
        g.macs = g.weights * prod(x[:-1])  # only its length scales evenly
        g.words = ["of weights", *(spell(tensor.shape) for tensor in g.constants[:2])]
    elif sorted(settings.get("order", [-1])) == list(range(len(x))):
        _transpose(g, x, settings["order"], named="nchwc" not in kernel.name)
    elif node.kind in _OPAQUE or "." in node.kind or (is_lite and node.kind.upper() != node.kind):
        g.words = ["on", *(spell(tensor.shape) for tensor in (*g.sources, *g.constants)[:8])]
    elif node.kind in _LOOKUPS:  # it touches only the rows that it is asked for
        g.reads, g.weights, g.sources, g.constants = g.writes, 0, g.results, []
    elif axes := settings.get("axes"):
        g.size = prod(x[: axes[0]]), prod(x[axes[-1] + 1 :])
        g.channels = prod(x[axes[0] : axes[-1] + 1]), cout
        if g.writes < g.reads or "Soft" in node.kind:
            g.words = ["of inner axes" if g.size[1] == 1 else "of outer axes"]
    elif node.kind.lower() in _ELEMENTWISE and len(node.inputs) == 2:
        g.out_size = g.writes // max(run := _run(y, [*g.sources, *g.constants]), 1), run
    if not g.macs:  # too few such kernels have large constants to give those a cost of their own
        g.reads, g.weights = g.reads + g.weights, 0
    name = _VIEWS.get(kernel.name, kernel.name.removeprefix("Fused"))
    mode = "" if node.kind == "Gemm" else settings.get("mode", "")
    return " ".join(filter(None, [name, *g.words, mode, _precision(g)])), g


def _operands(graph: ModelGraph, node: ModelNode) -> Geometry:
    sources = graph.variables(node) or list(node.inputs)
    constants = [tensor for tensor in node.inputs if graph.tensors[tensor].constant]
    # Quantised weights reach it through a node of their own.
    feeder = graph.producer.get(node.inputs[1]) if node.inputs[1:] else None
    if does_arithmetic(node) and feeder is not None and not graph.variables(graph.nodes[feeder]):
        sources, constants = sources[:1], list(graph.nodes[feeder].inputs)
    tensors = [[graph.tensors[t] for t in each] for each in (sources, constants, node.outputs)]
    return Geometry(tensors[0], tensors[1], tensors[2] or tensors[0])


def _image(shape: Dims, channels_last: bool) -> tuple[int, int, tuple[int, int]]:
    """Any shape as batch, channels and size."""
    if len(shape) < 3:
        return prod(shape[:-1]), prod(shape[-1:]), (1, 1)
    channels, sides = (shape[-1], shape[1:-1]) if channels_last else (shape[1], shape[2:])
    return shape[0], channels, (prod(sides[:-1]), sides[-1])


def _slide(g: Geometry, node: ModelNode, rank: int) -> None:
    settings: dict[str, Any] = node.settings
    sides, g.groups = [1, *settings["kernel"]], max(settings["groups"], 1)
    g.window = max(prod(sides[:-1]), 1), max(sides[-1], 1)
    g.stride, g.dilation = (max([1, *settings[name]]) for name in ("stride", "dilation"))
    g.channels = cin, cout = max(g.channels[0] // g.groups, 1), max(g.channels[1] // g.groups, 1)
    g.macs = (g.reads * cout if "trans" in node.kind.lower() else g.writes * cin) * prod(g.window)
    g.lanes = g.groups if cin == cout == 1 else cout
    if g.weights and g.groups > 1:
        g.words = ["depthwise" if cin == 1 else "grouped"]
    elif g.weights:
        g.words = ["1x1" if g.window == (1, 1) else "dense"]
    if node.kind == "DEPTHWISE_CONV_2D" and prod(g.window) > _FAST_TAPS:
        g.words = ["of a large window"]
    elif node.kind == "DEPTHWISE_CONV_2D":
        g.words = []
    g.words += [f"{rank - 2}D"] * (rank != 4)


def _multiply(g: Geometry, node: ModelNode, x: Dims, y: Dims) -> None:
    depth = x[0] if node.settings.get("mode", "0").startswith("1") else x[-1]
    if node.kind == "FULLY_CONNECTED" and g.constants:  # which flattens its input as it needs
        depth = (g.constants[0].shape or x)[-1]
    g.channels, g.lanes, g.macs = (depth, y[-1]), y[-1], g.writes * depth
    products = 1 if g.weights else prod(y[:-2])
    g.size = g.out_size = products, max(g.writes // max(y[-1] * products, 1), 1)
    g.words = ["of two inputs"] if not g.weights else ["of a vector"] * (g.size[1] == 1)


def _transpose(g: Geometry, x: Dims, order: list[int], named: bool) -> None:
    """With axes of one left out, and those that travel together joined."""
    kept = [axis for axis in order if x[axis] > 1]
    ranks = [sorted(kept).index(axis) for axis in kept]
    starts = [at for at, rank in enumerate(ranks) if not at or rank != ranks[at - 1] + 1]
    sizes = [
        prod(x[axis] for axis in kept[low:high]) for low, high in pairwise([*starts, len(kept)])
    ]
    *_, width, height, inner = (1, 1, 1, *sizes)
    g.channels, g.size = ([*sizes, 1][0], inner), (height, width)
    if named and len(sizes) < 2:
        g.words = ["that moves nothing"]
    elif named:
        g.words = ["in rows" if ranks[-1] == len(ranks) - 1 else "in single elements"]


def _run(y: Dims, operands: list[Tensor]) -> int:
    """How many elements an elementwise kernel can do in one go, before broadcasting changes."""
    padded = [(*[1] * len(y), *(tensor.shape or ()))[::-1] for tensor in operands]
    axes = [(size, [p[at] == 1 for p in padded]) for at, size in enumerate(y[::-1]) if size > 1]
    return prod(size for size, _ in takewhile(lambda axis: axis[1] == axes[0][1], axes))


def _precision(g: Geometry) -> str:
    """Nothing for fp32 throughout."""
    weights = [tensor for tensor in g.constants if tensor.size > 64]
    tensors = g.sources[0], *sorted(weights, key=lambda tensor: tensor.size)[-1:], g.results[0]
    dtypes = dict.fromkeys(tensor.dtype.replace("float32", "float") for tensor in tensors)
    return "" if list(dtypes) == ["float"] else f"({', '.join(dtypes)})"
