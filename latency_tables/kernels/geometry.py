"""Names the family of a kernel, and gives its sizes in one form for all families.

That form is a convolution's: a window that slides over an image with channels. A matrix product,
for example, is a 1x1 window whose input channels are the dimension that it sums over. Table files
hold the names of families, so none may be reworded.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from typing import NamedTuple

from latency_tables.kernels.fusion import Kernel
from latency_tables.models.graph import Dims, ModelGraph, ModelNode, Tensor, spell

# ONNX names its operators in CamelCase, and TFLite in capitals.
_PRODUCTS = {"Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "FULLY_CONNECTED", "BATCH_MATMUL"}
_RECURRENT = {"LSTM", "GRU", "RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
_LOOKUPS = {"Gather", "GatherND", "GatherElements", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "prelu", "pow"}
_OPAQUE_IN_ONNX = {"Einsum", "Attention", "If", "Loop", "Scan", "DFT", "STFT", "DeformConv"}
_OPAQUE_IN_TFLITE = {"IF", "WHILE", "CONV_3D", "CONV_3D_TRANSPOSE", "STABLEHLO_COMPOSITE"}
_OPAQUE = _OPAQUE_IN_ONNX | _OPAQUE_IN_TFLITE
_RESHAPES = {
    "Flatten": "Reshape",
    "Squeeze": "Reshape",
    "Unsqueeze": "Reshape",
    "SQUEEZE": "RESHAPE",
    "EXPAND_DIMS": "RESHAPE",
}

_MOST_FAST_TAPS = 25  # XNNPACK has no depthwise kernel for more, and is then ten times slower.
_SHAPES_IN_A_NAME = 8
_LARGEST_PARAMETER = 64  # A constant with more elements is taken for weights, and not for a scale.


class Size(NamedTuple):
    """The sides of an image or a window. Any further axes are multiplied into the height."""

    height: int = 1
    width: int = 1


@dataclass
class Geometry:
    """The operands and sizes of one kernel. Sizes that do not apply to it keep their defaults."""

    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]
    variant: list[str] = field(default_factory=list)
    """The words that set its family apart from others with the same kernel name."""
    batch: int = 1
    groups: int = 1
    in_channels: int = 1
    out_channels: int = 1
    """This and `in_channels` count the channels of one group."""
    in_size: Size = field(default_factory=Size)
    out_size: Size = field(default_factory=Size)
    window: Size = field(default_factory=Size)
    stride: int = 1
    dilation: int = 1
    macs: int = 0
    vector_length: int = 0
    """The length of the axis that vector units work along, for a kernel that has MACs."""

    def __post_init__(self) -> None:
        self.reads = sum(tensor.size for tensor in self.inputs)
        self.weights = sum(tensor.size for tensor in self.constants)
        self.writes = sum(tensor.size for tensor in self.outputs)

    @property
    def in_shape(self) -> Dims:
        """The shape of its first input."""
        return self.inputs[0].shape or ()

    @property
    def out_shape(self) -> Dims:
        """The shape of its first output."""
        return self.outputs[0].shape or ()


def does_arithmetic(node: ModelNode) -> bool:
    """Says whether a node slides a window or multiplies matrices."""
    return "groups" in node.settings or node.kind in _PRODUCTS


def classify(graph: ModelGraph, kernel: Kernel) -> tuple[str, Geometry | None]:
    """Returns a kernel's family and its geometry, which is None if a shape depends on the data."""
    node = graph.nodes[kernel.main_node]
    if kernel.converted_tensor is not None:
        tensors = (kernel.converted_tensor,)
        node = ModelNode(node.name, kind="", inputs=tensors, outputs=tensors, settings={})
    geometry = _operands(graph, node)
    operands = [*geometry.inputs, *geometry.constants, *geometry.outputs]
    if not geometry.inputs or any(tensor.shape is None for tensor in operands):
        return kernel.name, None

    _fill_in_sizes(geometry, node, kernel.name, is_tflite=graph.format == "tflite")
    if not geometry.macs:
        # Too few such kernels have large constants for those to get a cost of their own.
        geometry.reads += geometry.weights
        geometry.weights = 0
    name = _RESHAPES.get(kernel.name, kernel.name.removeprefix("Fused"))
    mode = "" if node.kind == "Gemm" else node.settings.get("mode", "")
    words = [name, *geometry.variant, mode, _number_types(geometry)]
    return " ".join(word for word in words if word), geometry


def _operands(graph: ModelGraph, node: ModelNode) -> Geometry:
    """Returns a geometry that holds only the node's tensors."""
    inputs = graph.variables(node) or list(node.inputs)
    constants = [tensor for tensor in node.inputs if graph.tensors[tensor].constant]
    if does_arithmetic(node) and len(node.inputs) > 1 and node.inputs[1] in graph.producer:
        # Quantised weights arrive through a node of their own, whose inputs are all constant.
        feeder = graph.nodes[graph.producer[node.inputs[1]]]
        if not graph.variables(feeder):
            inputs, constants = inputs[:1], list(feeder.inputs)
    return Geometry(
        inputs=[graph.tensors[index] for index in inputs],
        constants=[graph.tensors[index] for index in constants],
        outputs=[graph.tensors[index] for index in node.outputs or inputs],
    )


def _fill_in_sizes(geometry: Geometry, node: ModelNode, kernel_name: str, is_tflite: bool) -> None:
    """Reads the kernel's first input and output as images, and then adapts that to its kind."""
    in_shape, settings = geometry.in_shape, node.settings
    batch, geometry.in_channels, geometry.in_size = _as_image(in_shape, is_tflite)
    _, geometry.out_channels, geometry.out_size = _as_image(geometry.out_shape, is_tflite)
    is_custom = "." in node.kind or (is_tflite and node.kind.upper() != node.kind)

    if "groups" in settings:
        geometry.batch = batch
        _as_window(geometry, node)
    elif node.kind in _PRODUCTS and in_shape and geometry.out_shape:
        _as_product(geometry, node)
    elif node.kind in _RECURRENT:
        # Only the length of the sequence scales its cost evenly.
        geometry.macs = geometry.weights * prod(in_shape[:-1])
        geometry.variant = ["of weights", *_shapes(geometry.constants[:2])]
    elif "order" in settings and sorted(settings["order"]) == list(range(len(in_shape))):
        _as_transpose(geometry, settings["order"], has_variants="nchwc" not in kernel_name)
    elif node.kind in _OPAQUE or is_custom:
        # Its cost does not follow the size of its tensors, so each set of shapes is a family.
        operands = [*geometry.inputs, *geometry.constants]
        geometry.variant = ["on", *_shapes(operands[:_SHAPES_IN_A_NAME])]
    elif node.kind in _LOOKUPS:
        # It touches only the rows that it is asked for.
        geometry.inputs, geometry.constants = geometry.outputs, []
        geometry.reads, geometry.weights = geometry.writes, 0
    elif settings.get("axes"):
        _as_work_along_axes(geometry, node)
    elif node.kind.lower() in _ELEMENTWISE and len(node.inputs) == 2:
        length = _contiguous_length(geometry)
        geometry.out_size = Size(geometry.writes // max(length, 1), length)


def _as_image(shape: Dims, channels_last: bool) -> tuple[int, int, Size]:
    """Reads any shape as a batch, a number of channels and a size."""
    if len(shape) < 3:
        return prod(shape[:-1]), prod(shape[-1:]), Size()
    channels, sides = (shape[-1], shape[1:-1]) if channels_last else (shape[1], shape[2:])
    return shape[0], channels, Size(prod(sides[:-1]), sides[-1])


def _as_window(geometry: Geometry, node: ModelNode) -> None:
    """Fills in a convolution or a pooling."""
    sides = [1, *node.settings["kernel"]]
    geometry.window = Size(max(prod(sides[:-1]), 1), max(sides[-1], 1))
    geometry.stride = max([1, *node.settings["stride"]])
    geometry.dilation = max([1, *node.settings["dilation"]])
    geometry.groups = max(node.settings["groups"], 1)
    geometry.in_channels = max(geometry.in_channels // geometry.groups, 1)
    geometry.out_channels = max(geometry.out_channels // geometry.groups, 1)

    taps = prod(geometry.window)
    if "trans" in node.kind.lower():  # A transposed convolution spreads each input over a window.
        geometry.macs = geometry.reads * geometry.out_channels * taps
    else:
        geometry.macs = geometry.writes * geometry.in_channels * taps
    is_per_channel = geometry.in_channels == geometry.out_channels == 1
    geometry.vector_length = geometry.groups if is_per_channel else geometry.out_channels

    if node.kind == "DEPTHWISE_CONV_2D":
        geometry.variant = ["of a large window"] if taps > _MOST_FAST_TAPS else []
    elif geometry.weights and geometry.groups > 1:
        geometry.variant = ["depthwise" if geometry.in_channels == 1 else "grouped"]
    elif geometry.weights:
        geometry.variant = ["1x1" if taps == 1 else "dense"]
    spatial_axes = len(geometry.in_shape) - 2
    if spatial_axes != 2:
        geometry.variant.append(f"{spatial_axes}D")


def _as_product(geometry: Geometry, node: ModelNode) -> None:
    """Fills in a matrix product. Its height counts the products, and its width the rows of each."""
    in_shape, out_shape = geometry.in_shape, geometry.out_shape
    is_transposed = node.settings.get("mode", "0").startswith("1")
    depth = in_shape[0] if is_transposed else in_shape[-1]
    if node.kind == "FULLY_CONNECTED" and geometry.constants:
        # It flattens its input to suit its weights.
        depth = (geometry.constants[0].shape or in_shape)[-1]
    columns = out_shape[-1]
    products = 1 if geometry.weights else prod(out_shape[:-2])
    rows = max(geometry.writes // max(columns * products, 1), 1)

    geometry.in_channels = depth
    geometry.out_channels = geometry.vector_length = columns
    geometry.in_size = geometry.out_size = Size(products, rows)
    geometry.macs = geometry.writes * depth
    if not geometry.weights:
        geometry.variant = ["of two inputs"]
    elif rows == 1:
        geometry.variant = ["of a vector"]


def _as_transpose(geometry: Geometry, order: list[int], has_variants: bool) -> None:
    """Fills in a transpose, after simplifying it as runtimes do.

    Axes of length one are left out, and neighbouring axes that stay neighbours become one. The
    outermost of the output's axes is then taken for the input channels, and the innermost for the
    output channels.
    """
    shape = geometry.in_shape
    axes = [axis for axis in order if shape[axis] > 1]
    ranks = [sorted(axes).index(axis) for axis in axes]
    starts = [at for at, rank in enumerate(ranks) if at == 0 or rank != ranks[at - 1] + 1]
    lengths = [
        prod(shape[axis] for axis in axes[start:stop])
        for start, stop in pairwise([*starts, len(axes)])
    ]
    width, height, geometry.out_channels = [1, 1, 1, *lengths][-3:]
    geometry.in_channels = lengths[0] if lengths else 1
    geometry.in_size = Size(height, width)
    if not has_variants:
        return
    if len(lengths) < 2:
        geometry.variant = ["that moves nothing"]
    else:
        keeps_innermost_axis = ranks[-1] == len(ranks) - 1
        geometry.variant = ["in rows" if keeps_innermost_axis else "in single elements"]


def _as_work_along_axes(geometry: Geometry, node: ModelNode) -> None:
    """Fills in a reduction, a softmax, a concatenation or the like, whose axes are its channels."""
    shape, axes = geometry.in_shape, node.settings["axes"]
    start, stop = axes[0], axes[-1] + 1
    geometry.in_channels = prod(shape[start:stop])
    geometry.in_size = Size(prod(shape[:start]), prod(shape[stop:]))
    if geometry.writes < geometry.reads or "Soft" in node.kind:
        geometry.variant = ["of inner axes" if geometry.in_size.width == 1 else "of outer axes"]


def _contiguous_length(geometry: Geometry) -> int:
    """Returns how many elements an elementwise kernel does in one pass of its inner loop.

    That loop spans the innermost axes for as long as the same operands are broadcast along them.
    """
    shapes = [tensor.shape or () for tensor in (*geometry.inputs, *geometry.constants)]
    length, innermost = 1, None
    for depth, size in enumerate(reversed(geometry.out_shape), start=1):
        if size <= 1:
            continue
        is_broadcast = [len(shape) < depth or shape[-depth] == 1 for shape in shapes]
        innermost = innermost or is_broadcast
        if is_broadcast != innermost:
            break
        length *= size
    return length


def _shapes(tensors: list[Tensor]) -> list[str]:
    return [spell(tensor.shape) for tensor in tensors]


def _number_types(geometry: Geometry) -> str:
    """Names the types of the input, the weights and the output, unless all of them are fp32."""
    weights = [tensor for tensor in geometry.constants if tensor.size > _LARGEST_PARAMETER]
    largest = sorted(weights, key=lambda tensor: tensor.size)[-1:]
    tensors = [geometry.inputs[0], *largest, geometry.outputs[0]]
    types = list(dict.fromkeys(tensor.dtype.replace("float32", "float") for tensor in tensors))
    return "" if types == ["float"] else f"({', '.join(types)})"
