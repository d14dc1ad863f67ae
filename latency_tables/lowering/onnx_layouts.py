"""Chooses the order of axes for each ONNX layer, and moves tensors between those orders.

ONNX's convolutions want the channels first, and its token ops want them last. A torch model
permutes once before a run of token ops and once after it, and so does this.
"""

from enum import Enum

from latency_tables.lowering.layers import INPUT, Layer
from latency_tables.lowering.onnx_graph import OnnxGraph
from latency_tables.network import ops
from latency_tables.network.ops import Shape
from latency_tables.network.token_ops import token_count


class TensorLayout(Enum):
    """The axes of a tensor, after the batch."""

    IMAGE = "image"
    """Channels, height and width. A vector counts as this too, since it has only one order."""
    PIXELS = "pixels"
    """Height, width and channels, as in ConvNeXt."""
    SEQUENCE = "sequence"
    """Tokens and channels, as in ViT. Attention needs this one."""


_TOKEN_OPS = (ops.LayerNorm, ops.MatMul, ops.Attention)
_ANY_LAYOUT_OPS = (ops.Add, ops.Activation, ops.Polynomial)


class TensorLayouts:
    """Knows the layouts in which each layer's output exists, and makes others when asked."""

    def __init__(self, graph: OnnxGraph, layers: list[Layer], input_shape: Shape) -> None:
        self._graph = graph
        self._shapes = {INPUT: input_shape} | {layer.name: layer.output_shape for layer in layers}
        self._before_attention = _leading_to_attention(layers)
        # For each output, these are its ONNX tensors. The first is the one that its layer wrote.
        self._forms: dict[str, dict[TensorLayout, str]] = {}

    def choose(self, layer: Layer) -> TensorLayout:
        """Returns the layout in which the layer should read its inputs and write its output."""
        if isinstance(layer.op, _ANY_LAYOUT_OPS):
            for layout in map(self._written_layout, layer.inputs):
                is_at_hand = all(layout in self._forms[name] for name in layer.inputs)
                if layout is not TensorLayout.IMAGE and is_at_hand:
                    return layout
        if not isinstance(layer.op, _TOKEN_OPS) or len(layer.input_shape) == 1:
            return TensorLayout.IMAGE
        if (
            layer.name in self._before_attention
            or TensorLayout.SEQUENCE in self._forms[layer.inputs[0]]
        ):
            return TensorLayout.SEQUENCE
        return TensorLayout.PIXELS

    def record(self, name: str, layout: TensorLayout, tensor: str) -> None:
        """Notes that the ONNX tensor holds the output of the layer of that name."""
        self._forms[name] = {layout: tensor}

    def get(self, name: str, layout: TensorLayout) -> str:
        """Returns the ONNX tensor with a layer's output in that layout. It converts only once."""
        forms = self._forms[name]
        if layout not in forms:
            if layout is TensorLayout.IMAGE:
                forms[layout] = self._to_image(name)
            else:
                forms[layout] = self._from_image(name, layout)
        return forms[layout]

    def _written_layout(self, name: str) -> TensorLayout:
        return next(iter(self._forms[name]))

    def _from_image(self, name: str, layout: TensorLayout) -> str:
        image, shape = self.get(name, TensorLayout.IMAGE), self._shapes[name]
        if layout is TensorLayout.PIXELS:
            return self._graph.transpose(image, (0, 2, 3, 1), f"{name}.pixels")
        flat = self._graph.reshape(image, (shape[0], token_count(shape)), f"{name}.flat")
        return self._graph.transpose(flat, (0, 2, 1), f"{name}.sequence")

    def _to_image(self, name: str) -> str:
        """Adds the nodes that put a tensor's channels first, and returns the result's name."""
        layout = self._written_layout(name)
        tensor = self._forms[name][layout]
        if layout is TensorLayout.PIXELS:
            return self._graph.transpose(tensor, (0, 3, 1, 2), f"{name}.image")
        flat = self._graph.transpose(tensor, (0, 2, 1), f"{name}.channels")
        return self._graph.reshape(flat, self._shapes[name], f"{name}.image")


def _leading_to_attention(layers: list[Layer]) -> set[str]:
    """Returns the names of the layers that lead to an attention through no op on images."""
    names = {layer.name for layer in layers if isinstance(layer.op, ops.Attention)}
    for layer in reversed(layers):
        if layer.name in names and isinstance(layer.op, _TOKEN_OPS + _ANY_LAYOUT_OPS):
            names.update(layer.inputs)
    return names
