"""Reads the settings that change an ONNX node's cost, in the same form for every opset.

To read another kind of node, write a function for it and list it in `_READERS`.
"""

from collections.abc import Callable
from typing import Any

import onnx
from onnx import helper, numpy_helper

from latency_tables.base.identifiers import digest
from latency_tables.models.graph import NodeSettings
from latency_tables.models.onnx_file import nested_nodes
from latency_tables.models.onnx_inference import TensorInference

_SLOW_AVERAGE_POOL_OPSET = 19
_MAX_MODE_CHARS = 200
_DEFAULT_AXIS = {
    "Concat": 0,
    "Split": 0,
    "Gather": 0,
    "Softmax": -1,
    "LogSoftmax": -1,
    "LayerNormalization": -1,
}


class _NodeView:
    """A node, with its attributes and with what is known of its inputs."""

    def __init__(self, node: onnx.NodeProto, tensors: TensorInference) -> None:
        self.proto, self.tensors, self.kind = node, tensors, node.op_type
        self.attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.input_shape = (tensors.shape(node.input[0]) if node.input else None) or ()
        self.rank = len(self.input_shape)

    def text(self, name: str, default: str) -> str:
        """Returns an attribute that is a string."""
        return str(self.attributes[name].decode()) if name in self.attributes else default

    def numbers(self, name: str, position: int) -> list[Any]:
        """Returns a list that old opsets have as an attribute, and new ones as a constant input.

        It is empty if it is absent or unknown.
        """
        if self.attributes.get(name):
            return list(self.attributes[name])
        inputs = self.proto.input
        value = self.tensors.value(inputs[position]) if position < len(inputs) else None
        return list(numpy_helper.to_array(value).ravel().tolist()) if value else []


def node_settings(node: onnx.NodeProto, tensors: TensorInference) -> NodeSettings:
    """Returns a node's settings. It has none if its first input is a scalar or of unknown shape."""
    view = _NodeView(node, tensors)
    if not view.input_shape:
        return {}
    if view.kind.startswith("Reduce"):
        return _reduction(view)
    return _READERS.get(view.kind, _algorithm)(view)


def _window(node: _NodeView) -> NodeSettings:
    """Returns the settings of a convolution or a pooling, with ONNX's defaults filled in."""
    attributes, inputs = node.attributes, node.proto.input
    is_pooling = len(inputs) == 1
    weight = "" if is_pooling else inputs[3 if node.kind == "QLinearConv" else 1]
    weight_sides = (node.tensors.shape(weight) or ())[2:]
    ones = [1] * (node.rank - 2)
    return {
        "kernel": list(attributes.get("kernel_shape") or weight_sides or ones),
        "stride": list(attributes.get("strides") or ones),
        "dilation": list(attributes.get("dilations") or ones),
        "groups": attributes.get("group", 1) if weight else node.input_shape[1],
        "counts_padding": bool(attributes.get("count_include_pad")),
        "ceil": bool(attributes.get("ceil_mode")),
        "new": node.kind == "AveragePool" and node.tensors.opset >= _SLOW_AVERAGE_POOL_OPSET,
    }


def _transpose(node: _NodeView) -> NodeSettings:
    return {"order": list(node.attributes.get("perm") or reversed(range(node.rank)))}


def _gemm(node: _NodeView) -> NodeSettings:
    return {"mode": f"{node.attributes.get('transA', 0)}{node.attributes.get('transB', 0)}"}


def _pad(node: _NodeView) -> NodeSettings:
    pads = node.numbers("pads", 1)  # All the axes' starts come first, and then all their ends.
    of_batch_and_channels = pads[:2] + pads[node.rank : node.rank + 2]
    is_spatial = bool(pads) and not any(of_batch_and_channels)
    return {"mode": node.text("mode", "constant"), "spatial": is_spatial}


def _resize(node: _NodeView) -> NodeSettings:
    corners = node.text("coordinate_transformation_mode", "half_pixel")
    return {"mode": node.text("mode", "nearest"), "corners": corners}


def _reduction(node: _NodeView) -> NodeSettings:
    axes = node.numbers("axes", 1) or range(node.rank)
    return {"axes": sorted(axis % node.rank for axis in axes)}


def _one_axis(node: _NodeView) -> NodeSettings:
    return {"axes": [node.attributes.get("axis", _DEFAULT_AXIS[node.kind]) % node.rank]}


def _algorithm(node: _NodeView) -> NodeSettings:
    """Returns what tells apart two nodes of any other kind: their strings, and a hash of a body."""
    words = [
        value.decode(errors="replace")
        for value in node.attributes.values()
        if isinstance(value, bytes) and value != b"none"
    ]
    body = [inner.op_type for inner in nested_nodes(node.proto)]
    if body:
        words.append(digest(body))
    return {"mode": " ".join(words)[:_MAX_MODE_CHARS]} if words else {}


_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "QLinearConv", "ConvInteger")
_READERS: dict[str, Callable[[_NodeView], NodeSettings]] = {
    **dict.fromkeys(_WINDOWS, _window),
    **dict.fromkeys(_DEFAULT_AXIS, _one_axis),
    "Transpose": _transpose,
    "Gemm": _gemm,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
}
