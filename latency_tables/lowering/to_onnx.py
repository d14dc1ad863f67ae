"""Writes a network as ONNX, with the nodes that torch's exporter and ORT's quantiser emit."""

import json
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from latency_tables.errors import InputError
from latency_tables.lowering import fragments
from latency_tables.lowering import quantisation as q
from latency_tables.lowering.layers import INPUT, Layer, Tensor, Weights, folded, fused, pieces
from latency_tables.lowering.protobuf import field_header
from latency_tables.network import ops
from latency_tables.network.graph import Network
from latency_tables.network.ops import Shape

# onnx's own defaults are newer than onnxruntime accepts.
IR_VERSION, OPSET = 10, 17

_NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def to_onnx(
    network: Network,
    batch: int = 1,
    precision: str = "fp32",
    weights: Weights | None = None,
    inner: bool = False,
) -> bytes:
    """An `inner` int8 model takes and gives integers, as a block inside a network does."""
    writer = _written(network, batch, precision, weights, inner)
    parts = [writer.model.SerializeToString()]
    for name, period, shape in writer.constants:
        # Protobuf merges concatenated messages. Appending each tensor as a model of its own
        # copies the weights once, where filling in one message copies them four times.
        size = prod(shape) * period.itemsize
        head = _heading(name, period, shape).SerializeToString()
        head += field_header(TensorProto.RAW_DATA_FIELD_NUMBER, size)
        for field in (GraphProto.INITIALIZER_FIELD_NUMBER, ModelProto.GRAPH_FIELD_NUMBER):
            head = field_header(field, len(head) + size) + head
        parts += [head, *pieces(period.ravel(), prod(shape))]
    return b"".join(parts)


def outline(network: Network, batch: int, precision: str, inner: bool = False) -> ModelProto:
    """The same model with only the shapes of its weights: to be read, and not run."""
    writer = _written(network, batch, precision, None, inner)
    for name, period, shape in writer.constants:
        writer.model.graph.initializer.append(_heading(name, period, shape))
        if period.size == prod(shape):
            writer.model.graph.initializer[-1].raw_data = period.tobytes()
    return writer.model


def _heading(name: str, period: NDArray[Any], shape: Shape) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(period.dtype)
    return TensorProto(name=name, data_type=kind, dims=shape)


def _written(
    network: Network, batch: int, precision: str, weights: Weights | None, inner: bool
) -> "_Writer":
    writer = _Writer(batch, precision)
    layers = folded(network, weights)
    edge = helper.np_dtype_to_tensor_dtype(np.dtype(writer.dtype))
    if precision == "int8":
        output = writer.quantised(layers, inner)
        edge = TensorProto.UINT8 if inner else edge
    else:
        for layer in layers:
            writer.layer(layer, [*layer.inputs, *writer.weights(layer)], layer.name)
        output = layers[-1].name
    graph = writer.model.graph
    graph.input.append(helper.make_tensor_value_info(INPUT, edge, (batch, *network.input)))
    graph.output.append(helper.make_tensor_value_info(output, edge, (batch, *network.output)))
    return writer


class _Writer:
    def __init__(self, batch: int, precision: str) -> None:
        self.batch, self.takes_fragments = batch, precision == "fp32"
        self.dtype: Any = np.float16 if precision == "fp16" else np.float32
        self.model = ModelProto(ir_version=IR_VERSION, producer_name="latlab")
        self.model.opset_import.add(version=OPSET)
        self.model.graph.name = "latlab"
        self.constants: list[tuple[str, NDArray[Any], Shape]] = []

    def node(self, kind: str, inputs: list[str], name: str, **attributes: Any) -> str:
        self.model.graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, period: NDArray[Any], shape: Shape | None = None) -> str:
        self.constants.append((name, period, period.shape if shape is None else shape))
        return name

    def weights(self, layer: Layer) -> list[str]:
        return [
            self.constant(
                f"{layer.name}.{part}", t.period().astype(self.dtype, copy=False), t.shape
            )
            for part, t in (("weight", layer.weight), ("bias", layer.bias))
            if t
        ]

    def layer(self, layer: Layer, inputs: list[str], name: str) -> str:
        match layer.op:
            case ops.Conv() as op:
                extra = {"dilations": op.dilation, "group": op.groups}
                return self.node("Conv", inputs, name, **_window(op), **extra)
            case ops.Linear():
                return self.node("Gemm", inputs, name, transB=1)
            case ops.Activation("relu"):
                return self.node("Relu", inputs, name)
            case ops.Activation("relu6"):
                bounds = [self.constant(f"{name}.{v}", np.array(v, self.dtype)) for v in (0, 6)]
                return self.node("Clip", inputs + bounds, name)
            case ops.Activation("hswish"):
                return self.node("HardSwish", inputs, name)
            case ops.Activation("hsigmoid"):
                return self.node("HardSigmoid", inputs, name, alpha=1 / 6)
            case ops.Activation("sigmoid" | "tanh" as kind):
                return self.node(kind.title(), inputs, name)
            case ops.Activation("softmax"):
                return self.node("Softmax", inputs, name, axis=1)
            case ops.Activation("silu"):
                gate = self.node("Sigmoid", inputs, f"{name}.gate")
                return self.node("Mul", [*inputs, gate], name)
            case ops.Activation("gelu"):
                root, one, half = (
                    self.constant(f"{name}.{at}", np.array(value, self.dtype))
                    for at, value in enumerate((2**0.5, 1, 0.5))
                )
                erf = self.node(
                    "Erf", [self.node("Div", [*inputs, root], f"{name}.x")], f"{name}.e"
                )
                gate = self.node("Add", [erf, one], f"{name}.gate")
                return self.node(
                    "Mul", [self.node("Mul", [*inputs, gate], f"{name}.twice"), half], name
                )
            case ops.Concat():
                return self.node("Concat", inputs, name, axis=1)
            case ops.Take(start, stop):
                bounds = [
                    self.constant(f"{name}.{at}", np.array([value], np.int64))
                    for at, value in enumerate((start, stop, 1))
                ]
                return self.node("Slice", inputs + bounds, name)
            case ops.Upsample(factor, smooth):
                scales = self.constant(f"{name}.scales", np.array((1, 1, *factor), np.float32))
                how = {"mode": "linear"} if smooth else _NEAREST
                return self.node("Resize", [*inputs, "", scales], name, **how)
            case ops.Exported(fragment):
                return self._splice(json.loads(fragment), inputs[0], name)
            case ops.Polynomial(a, b, c):
                a_, b_, c_ = (
                    self.constant(f"{name}.{letter}", np.array(value, self.dtype))
                    if value or letter != "c"
                    else ""
                    for letter, value in zip("abc", (a, b, c), strict=True)
                )
                line = self.node(
                    "Add", [self.node("Mul", [*inputs, a_], f"{name}.ax"), b_], f"{name}.line"
                )
                product = self.node("Mul", [*inputs, line], f"{name}.product" if c else name)
                return self.node("Add", [product, c_], name) if c else product
            case ops.Shortcut(_, stride) as op:
                before, after = op.margins(layer.x)
                lists = [
                    (0, 0),
                    layer.x[1:],
                    (2, 3),
                    (stride, stride),
                    (0, before, 0, 0, 0, after, 0, 0),
                ]
                *window, pads = (
                    self.constant(f"{name}.{at}", np.array(v, np.int64))
                    for at, v in enumerate(lists)
                )
                return self.node(
                    "Pad", [self.node("Slice", inputs + window, f"{name}.kept"), pads], name
                )
            case ops.Add():
                return self.node("Add", inputs, name)
            case ops.Scale():
                return self.node("Mul", inputs, name)
            case ops.GlobalMean():
                return self.node("GlobalAveragePool", inputs, name)
            case ops.MaxPool() as op:
                return self.node("MaxPool", inputs, name, **_window(op))
            case ops.MeanPool() as op:
                return self.node("AveragePool", inputs, name, **_window(op))
            case ops.Flatten():
                return self.node("Flatten", inputs, name)
            case ops.Shuffle(groups):
                split = (groups, layer.x[0] // groups, *layer.x[1:])
                grouped = self._reshape(inputs[0], split, f"{name}.split")
                swapped = self.node("Transpose", [grouped], f"{name}.swap", perm=(0, 2, 1, 3, 4))
                return self._reshape(swapped, layer.y, name)
        raise layer.refusal("ONNX")

    def _splice(self, fragment: dict[str, Any], source: str, name: str) -> str:
        if not self.takes_fragments:
            raise InputError("blocks exported from torch modules are measured in fp32 only")
        opset = self.model.opset_import[0]
        opset.version = max(opset.version, fragment["opset"])
        edges = {"": "", fragments.SOURCE: source, fragment["result"]: name}

        def here(tensor: str) -> str:
            return edges.get(tensor, f"{name}.{tensor}")

        for tensor, shape, scale in fragment["weights"]:
            period = Tensor(shape, scale=abs(scale)).period()
            self.constant(here(tensor), 1 + abs(period) if scale < 0 else period, shape)
        for tensor, dtype, shape, values in fragment["constants"]:
            self.constant(here(tensor), np.array(values, dtype), shape)
        for kind, inputs, outputs, attributes in fragment["nodes"]:
            tensors = {
                key: numpy_helper.from_array(np.array(value["values"], value["dtype"]))
                for key, value in attributes.items()
                if isinstance(value, dict)
            }
            x, y = list(map(here, inputs)), list(map(here, outputs))
            node = helper.make_node(kind, x, y, y[0], None, None, None, **attributes | tensors)
            self.model.graph.node.append(node)
        return name

    def _reshape(self, tensor: str, shape: Shape, name: str) -> str:
        target = self.constant(f"{name}.shape", np.array((self.batch, *shape), np.int64))
        return self.node("Reshape", [tensor, target], name)

    def quantised(self, layers: list[Layer], inner: bool) -> str:
        """QDQ form: uint8 activations and int8 weights, which onnxruntime fuses."""
        ranges = {INPUT: q.SIGNED}
        stored = {INPUT: INPUT}
        operands: dict[q.Range, list[str]] = {}

        def convert(kind: str, tensor: str, bounds: q.Range, name: str) -> str:
            if bounds not in operands:
                label = f"range{len(operands)}"
                operands[bounds] = [
                    self.constant(f"{label}.scale", np.array(bounds.scale, np.float32)),
                    self.constant(f"{label}.zero", np.array(bounds.zero + 128, np.uint8)),
                ]
            return self.node(kind, [tensor, *operands[bounds]], name)

        if not inner:
            stored[INPUT] = convert("QuantizeLinear", INPUT, q.SIGNED, f"{INPUT}.int")
        # A range that starts at zero is the ReLU, so the node itself is dropped.
        for layer, last in fused(layers, (ops.Conv, ops.Add)):
            inputs = [
                convert("DequantizeLinear", stored[name], ranges[name], f"{layer.name}.in{at}")
                for at, name in enumerate(layer.inputs)
            ]
            source = ranges[layer.inputs[0]]
            result = self.layer(layer, inputs + self._int_weights(layer, source), layer.name)
            ranges[last.name] = bounds = q.output_range(last, source)
            stored[last.name] = convert("QuantizeLinear", result, bounds, f"{last.name}.int")
        end = layers[-1].name
        return (
            stored[end] if inner else convert("DequantizeLinear", stored[end], ranges[end], "out")
        )

    def _int_weights(self, layer: Layer, source: q.Range) -> list[str]:
        if not (layer.weight and layer.bias):
            return []
        weight, scale = q.quantise_weight(layer.weight)
        bias_scale = scale * source.scale
        names = []
        for part, values, shape, step in (
            ("weight", weight, layer.weight.shape, scale),
            ("bias", q.quantise_bias(layer.bias, bias_scale), layer.bias.shape, bias_scale),
        ):
            name = f"{layer.name}.{part}"
            operands = [
                self.constant(f"{name}.int", values, shape),
                self.constant(f"{name}.scale", np.array([step], np.float32), shape[:1]),
                self.constant(f"{name}.zero", np.zeros(1, values.dtype), shape[:1]),
            ]
            names.append(self.node("DequantizeLinear", operands, name, axis=0))
        return names


def _window(op: ops.Conv | ops.Pool) -> dict[str, Any]:
    return {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}


def onnx_pieces(
    network: Network, batch: int, precision: str, weights: Weights | None, inner: bool
) -> Iterator[bytes]:
    return iter([to_onnx(network, batch, precision, weights, inner)])
