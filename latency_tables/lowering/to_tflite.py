"""Writes a network as TFLite, with the ops and fused activations the official converter emits."""

from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from latency_tables.errors import InputError
from latency_tables.lowering import quantisation as q
from latency_tables.lowering.layers import INPUT, Layer, Tensor, Weights, folded, fused
from latency_tables.lowering.tflite_file import Quantisation, TfliteFile
from latency_tables.network import ops
from latency_tables.network.graph import Network
from latency_tables.network.ops import Shape

_FUSED = {
    ops.Activation("relu"): schema.ActivationFunctionType.RELU,
    ops.Activation("relu6"): schema.ActivationFunctionType.RELU6,
}
_UNARY = {"relu": "RELU", "relu6": "RELU6", "hswish": "HARD_SWISH", "sigmoid": "LOGISTIC",
          "gelu": "GELU", "tanh": "TANH"}  # fmt: skip
# The operator versions that first took int8. For the rest it is 2.
_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4, "HARD_SWISH": 1,
                  "RESHAPE": 1}  # fmt: skip
_GROUPED_CONV_VERSION = 6


def to_tflite(
    network: Network,
    batch: int = 1,
    precision: str = "fp32",
    weights: Weights | None = None,
    inner: bool = False,
) -> bytes:
    """Images are channels-last. fp16 is a delegate's setting, so its file is the fp32 one.

    An `inner` int8 model takes and gives integers, as a block inside a network does.
    """
    return written(network, batch, precision, weights, inner).pack()


def written(
    network: Network, batch: int, precision: str, weights: Weights | None, inner: bool
) -> TfliteFile:
    writer = _Writer(batch, precision == "int8")
    file, edges = writer.file, precision == "int8" and not inner
    if edges:
        source = file.tensor(INPUT, writer.dims(network.input), "float32")
        first = writer.activation(f"{INPUT}.int", writer.dims(network.input), q.SIGNED)
        file.operator("QUANTIZE", [source], first)
    else:
        source = first = writer.activation(INPUT, writer.dims(network.input), q.SIGNED)
    tensors = {INPUT: first}
    for layer, last in fused(folded(network, weights), (ops.Conv, ops.Linear, ops.Add)):
        result = writer.layer(layer, last, [tensors[name] for name in layer.inputs])
        tensors[last.name] = result
    if edges:
        output = file.tensor("out", writer.dims(network.output), "float32")
        result = file.operator("DEQUANTIZE", [result], output, version=2)
    file.source, file.result = source, result
    return file


class _Writer:
    def __init__(self, batch: int, int8: bool) -> None:
        self.file, self._batch, self._int8 = TfliteFile(), batch, int8
        self._ranges: dict[int, q.Range] = {}

    def dims(self, shape: Shape) -> Shape:
        return (self._batch, *shape[1:], shape[0])

    def activation(self, name: str, dims: Shape, bounds: q.Range) -> int:
        if self._int8:
            index = self.file.tensor(name, dims, "int8", _per_tensor(bounds.scale, bounds.zero))
        else:
            index = self.file.tensor(name, dims, "float32")
        self._ranges[index] = bounds
        return index

    def _op(self, kind: str, inputs: list[int], out: int, *options: str, **fields: Any) -> int:
        fields.setdefault("version", _INT8_VERSIONS.get(kind, 2) if self._int8 else 1)
        return self.file.operator(kind, inputs, out, *options, **fields)  # type: ignore[arg-type]

    def _ints(self, name: str, values: Any) -> int:
        return self.file.constant(name, np.array(values, np.int32))

    def _like(self, tensor: int, name: str, dims: Shape) -> int:
        return self.activation(name, dims, self._ranges[tensor])

    def layer(self, layer: Layer, last: Layer, inputs: list[int]) -> int:
        x, name = inputs[0], last.name
        out = self.activation(name, self.dims(layer.y), q.output_range(last, self._ranges[x]))
        fuse = {"fusedActivationFunction": _FUSED[last.op] if last is not layer else 0}  # type: ignore[index]
        match layer.op:
            case ops.Conv() as op:
                return self._conv(layer, op, x, out, fuse)
            case ops.Linear():
                operands = [x, *self._weights(layer, x, None, None)]
                return self._op("FULLY_CONNECTED", operands, out, "FullyConnectedOptions", **fuse)
            case ops.Activation("hsigmoid"):  # relu6(x + 3) / 6: TFLite has no op for it
                bounds = q.output_range(replace(layer, op=ops.Activation("relu6")), q.SIGNED)
                clamped = self.activation(f"{name}.clamp", self.dims(layer.y), bounds)
                relu6 = {"fusedActivationFunction": schema.ActivationFunctionType.RELU6}
                self._op("ADD", [x, self._scalar(f"{name}.3", 3)], clamped, "AddOptions", **relu6)
                return self._op(
                    "MUL", [clamped, self._scalar(f"{name}.6", 1 / 6)], out, "MulOptions"
                )
            case ops.Activation("softmax"):
                return self._op("SOFTMAX", inputs, out, "SoftmaxOptions", beta=1.0)
            case ops.Activation("silu"):
                bounds = q.output_range(replace(layer, op=ops.Activation("sigmoid")), q.SIGNED)
                gate = self.activation(f"{name}.gate", self.dims(layer.y), bounds)
                return self._op("MUL", [x, self._op("LOGISTIC", inputs, gate)], out, "MulOptions")
            case ops.Concat():
                parts = [self._matched(t, out, f"{name}.{at}") for at, t in enumerate(inputs)]
                return self._op("CONCATENATION", parts, out, "ConcatenationOptions", axis=-1)
            case ops.Take(start):
                begin = self._ints(f"{name}.begin", (*[0] * len(layer.x), start))
                extent = self._ints(f"{name}.size", self.dims(layer.y))
                return self._op("SLICE", [x, begin, extent], out)
            case ops.Upsample(_, smooth):
                operands = [x, self._ints(f"{name}.size", layer.y[1:])]
                if smooth:
                    how = {"halfPixelCenters": True, "version": 3}
                    return self._op(
                        "RESIZE_BILINEAR", operands, out, "ResizeBilinearOptions", **how
                    )
                return self._op("RESIZE_NEAREST_NEIGHBOR", operands, out)
            case ops.Activation(kind):
                return self._op(_UNARY[kind], inputs, out)
            case ops.Polynomial(a, b, c):
                ax, line = (
                    self._like(x, f"{name}.{n}", self.dims(layer.y)) for n in ("ax", "line")
                )
                product = self._like(x, f"{name}.product", self.dims(layer.y)) if c else out
                self._op("MUL", [x, self._scalar(f"{name}.a", a)], ax, "MulOptions")
                self._op("ADD", [ax, self._scalar(f"{name}.b", b)], line, "AddOptions")
                self._op("MUL", [x, line], product, "MulOptions")
                return (
                    self._op("ADD", [product, self._scalar(f"{name}.c", c)], out, "AddOptions")
                    if c
                    else out
                )
            case ops.Shortcut(_, stride) as op:
                lists = [
                    (0, 0, 0, 0),
                    self.dims(layer.x),
                    (1, stride, stride, 1),
                    ((0, 0), (0, 0), (0, 0), op.margins(layer.x)),
                ]
                *bounds_and_steps, pads = (
                    self._ints(f"{name}.{at}", v) for at, v in enumerate(lists)
                )
                kept = self._like(x, f"{name}.kept", self.dims((layer.x[0], *layer.y[1:])))
                self._op("STRIDED_SLICE", [x, *bounds_and_steps], kept, "StridedSliceOptions")
                return self._op("PAD", [kept, pads], out)
            case ops.Add():
                return self._op("ADD", inputs, out, "AddOptions", **fuse)
            case ops.Scale():
                return self._op("MUL", inputs, out, "MulOptions")
            case ops.GlobalMean():
                axes = self._ints(f"{name}.axes", (1, 2))
                return self._op("MEAN", [x, axes], out, "ReducerOptions", keepDims=True)
            case ops.Pool() as op:
                x, window = self._window(layer, op, op.kernel, x)
                kind = "MAX_POOL_2D" if isinstance(op, ops.MaxPool) else "AVERAGE_POOL_2D"
                size = {"filterHeight": op.kernel[0], "filterWidth": op.kernel[1]}
                return self._op(kind, [x], out, "Pool2DOptions", **window, **size)
            case ops.Flatten():
                return self._reshape(x, out, name, self.dims(layer.y))
            case ops.Shuffle(groups):
                # Four axes, with the pixels as one, which the GPU delegate also takes.
                split = (self._batch, layer.x[1] * layer.x[2], groups, layer.x[0] // groups)
                grouped = self._like(x, f"{name}.split", split)
                self._reshape(x, grouped, f"{name}.split", split)
                swapped = self._like(x, f"{name}.swap", (*split[:2], split[3], split[2]))
                self._op("TRANSPOSE", [grouped, self._ints(f"{name}.perm", (0, 1, 3, 2))], swapped)
                return self._reshape(swapped, out, name, self.dims(layer.y))
        raise layer.refusal("TFLite")

    def _matched(self, x: int, like: int, name: str) -> int:
        """Integers can be joined only if they share a range."""
        if not self._int8 or self._ranges[x] == self._ranges[like]:
            return x
        return self.file.operator("QUANTIZE", [x], self._like(like, name, self.file.shape(x)))

    def _reshape(self, x: int, out: int, name: str, dims: Shape) -> int:
        return self._op("RESHAPE", [x, self._ints(f"{name}.shape", dims)], out)

    def _scalar(self, name: str, value: float) -> int:
        if self._int8:
            return self.file.constant(
                name,
                np.array([127 * np.sign(value)], np.int8),
                None,
                _per_tensor(abs(value) / 127 or 1),
            )
        return self.file.constant(name, np.array([value], np.float32))

    def _conv(self, layer: Layer, op: ops.Conv, x: int, out: int, fields: dict[str, Any]) -> int:
        padded, window = self._window(layer, op, op.span, x)
        fields |= window | {"dilationHFactor": op.dilation[0], "dilationWFactor": op.dilation[1]}
        if op.is_depthwise(layer.x):
            fields["depthMultiplier"] = op.channels // op.groups
            if op.dilation != (1, 1) and not self._int8:
                fields["version"] = 2
            operands = [padded, *self._weights(layer, x, (1, 2, 3, 0), 3)]
            return self._op("DEPTHWISE_CONV_2D", operands, out, "DepthwiseConv2DOptions", **fields)
        if op.groups > 1:
            fields["version"] = _GROUPED_CONV_VERSION
        operands = [padded, *self._weights(layer, x, (0, 2, 3, 1), 0)]
        return self._op("CONV_2D", operands, out, "Conv2DOptions", **fields)

    def _window(
        self, layer: Layer, op: ops.Conv | ops.Pool, span: ops.Pair, x: int
    ) -> tuple[int, dict[str, Any]]:
        """TFLite pads only VALID or SAME, so any other padding is an op of its own."""
        same = ops.same_padding(layer.x, span, op.stride)
        mode = schema.Padding.SAME if op.padding == same else schema.Padding.VALID
        if op.padding != same and any(op.padding):
            if isinstance(op, ops.MeanPool):
                raise InputError(f"TFLite cannot average with the padding {op.padding}")
            top, left, bottom, right = op.padding
            shape = (layer.x[0], layer.x[1] + top + bottom, layer.x[2] + left + right)
            edges = self._ints(
                f"{layer.name}.edges", ((0, 0), (top, bottom), (left, right), (0, 0))
            )
            operands = [x, edges]
            if isinstance(op, ops.MaxPool):
                operands.append(self._lowest(f"{layer.name}.lowest", self._ranges[x]))
            x = self._like(x, f"{layer.name}.pad", self.dims(shape))
            self._op("PAD" if len(operands) == 2 else "PADV2", operands, x)
        return x, {"padding": mode, "strideH": op.stride[0], "strideW": op.stride[1]}

    def _lowest(self, name: str, bounds: q.Range) -> int:
        if self._int8:
            quantisation = _per_tensor(bounds.scale, bounds.zero)
            return self.file.constant(name, np.array(-128, np.int8), None, quantisation)
        return self.file.constant(name, np.array(-np.inf, np.float32))

    def _weights(self, layer: Layer, x: int, order: Shape | None, axis: int | None) -> list[int]:
        weight, bias, name = layer.weight, layer.bias, layer.name
        assert weight
        assert bias
        if order:
            given = None if weight.given is None else weight.given.transpose(order)
            weight = Tensor(tuple(weight.shape[at] for at in order), given, weight.scale)
        if not self._int8:
            return [
                self.file.constant(f"{name}.weight", weight.period(), weight.shape),
                self.file.constant(f"{name}.bias", bias.period(), bias.shape),
            ]
        values, scale = q.quantise_weight(weight)
        scales = np.full(1 if axis is None else bias.shape, scale, np.float32)
        step = self._ranges[x].scale
        biases = q.quantise_bias(bias, scale * step)
        return [
            self.file.constant(f"{name}.weight", values, weight.shape, (scales, 0, axis or 0)),
            self.file.constant(f"{name}.bias", biases, None, (scales * np.float32(step), 0, 0)),
        ]


def _per_tensor(scale: float, zero: int = 0) -> Quantisation:
    return np.array([scale], np.float32), zero, 0
