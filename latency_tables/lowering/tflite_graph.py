"""Adds tensors and operators to a TFLite file in one precision: float32, or int8 with ranges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from latency_tables.lowering import quantisation
from latency_tables.lowering.constants import Constant
from latency_tables.lowering.quantisation import Range
from latency_tables.lowering.tflite_file import Quantisation, TfliteFile
from latency_tables.network.ops import Shape

# An operator declares the first version of itself that has what it needs. For int8 that is
# version 2, except for these.
_INT8_VERSIONS = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
    "HARD_SWISH": 1,
    "RESHAPE": 1,
}
_INT8_MIN = -128


class TfliteGraph:
    """A file under construction. Methods that add a tensor or an operator return a tensor's index.

    Every activation has a range, which only an int8 file records.
    """

    def __init__(self, batch: int, int8: bool) -> None:
        self.file, self.batch, self.int8 = TfliteFile(), batch, int8
        self.ranges: dict[int, Range] = {}

    def dims(self, shape: Shape) -> Shape:
        """Returns one of our shapes as TFLite has it: the batch first, and the channels last."""
        return (self.batch, *shape[1:], shape[0])

    def activation(self, name: str, dims: Shape, value_range: Range) -> int:
        """Adds a tensor that an operator will write."""
        if self.int8:
            scheme = Quantisation(value_range.scale, value_range.zero)
            index = self.file.tensor(name, dims, "int8", scheme)
        else:
            index = self.file.tensor(name, dims, "float32")
        self.ranges[index] = value_range
        return index

    def like(self, tensor: int, name: str, dims: Shape | None = None) -> int:
        """Adds an activation with another's range, and by default with its shape."""
        return self.activation(name, dims or self.file.shape(tensor), self.ranges[tensor])

    def operator(
        self, kind: str, inputs: Sequence[int], out: int, options: Any = None, version: int = 1
    ) -> int:
        """Adds an operator of at least that version."""
        if self.int8:
            version = max(version, _INT8_VERSIONS.get(kind, 2))
        return self.file.operator(kind, inputs, out, options, version)

    def add(
        self, first: int, second: int, out: int, fused: int = schema.ActivationFunctionType.NONE
    ) -> int:
        """Adds an operator that sums two tensors into `out`, with an optional fused activation."""
        options = schema.AddOptionsT(fusedActivationFunction=fused)
        return self.operator("ADD", [first, second], out, options)

    def multiply(self, first: int, second: int, out: int) -> int:
        """Adds an element-wise product that writes the tensor `out`, and returns `out`."""
        return self.operator("MUL", [first, second], out, schema.MulOptionsT())

    def mean(self, x: int, axes: int, out: int) -> int:
        """Adds a mean that keeps the rank. `axes` is a constant tensor."""
        return self.operator("MEAN", [x, axes], out, schema.ReducerOptionsT(keepDims=True))

    def softmax(self, x: int, out: int) -> int:
        """Adds a softmax over the last axis that writes the tensor `out`, and returns `out`."""
        return self.operator("SOFTMAX", [x], out, schema.SoftmaxOptionsT(beta=1.0))

    def reshape(self, x: int, out: int, name: str) -> int:
        """Adds a reshape to the shape of `out`."""
        target = self.integers(f"{name}.shape", self.file.shape(out))
        return self.operator("RESHAPE", [x, target], out)

    def reshaped(self, x: int, dims: Shape, name: str) -> int:
        """Adds a reshape, and the tensor that it writes."""
        return self.reshape(x, self.like(x, name, dims), name)

    def transposed(self, x: int, order: Shape, name: str) -> int:
        """Adds a transposition, and the tensor that it writes."""
        dims = self.file.shape(x)
        out = self.like(x, name, tuple(dims[axis] for axis in order))
        return self.operator("TRANSPOSE", [x, self.integers(f"{name}.order", order)], out)

    def requantised(self, x: int, like: int, name: str) -> int:
        """Returns the tensor in the range of another, and adds a conversion if it needs one."""
        if not self.int8 or self.ranges[x] == self.ranges[like]:
            return x
        return self.file.operator("QUANTIZE", [x], self.like(like, name, self.file.shape(x)))

    def integers(self, name: str, values: Any) -> int:
        """Adds a constant such as a shape or a list of axes."""
        return self.file.constant(name, Constant.of(values, np.int32))

    def operand(self, name: str, values: Constant) -> int:
        """Adds a constant for an elementwise operator."""
        if not self.int8:
            return self.file.constant(name, values.cast(np.float32))
        integers, scale = quantisation.quantise_weight(values)
        return self.file.constant(name, integers, Quantisation(scale))

    def scalar(self, name: str, value: float) -> int:
        """Adds a constant that holds one number, and returns its tensor."""
        return self.operand(name, Constant.of([value], np.float64))

    def lowest(self, name: str, like: int) -> int:
        """Adds a scalar that is the lowest value which the tensor `like` can hold."""
        if not self.int8:
            return self.file.constant(name, Constant.of(-np.inf, np.float32))
        scheme = Quantisation(self.ranges[like].scale, self.ranges[like].zero)
        return self.file.constant(name, Constant.of(_INT8_MIN, np.int8), scheme)

    def weights(
        self, name: str, weight: Constant, bias: Constant | None, x: int, channel_axis: int | None
    ) -> list[int]:
        """Adds the weight and the bias of a product with `x`, and returns them as its operands.

        In int8 they get a scale for each output channel, or a single one if there is no axis.
        """
        weight_scheme = bias_scheme = None
        if self.int8:
            channels = 1 if channel_axis is None else weight.shape[channel_axis]
            weight, scale = quantisation.quantise_weight(weight)
            bias_scale = scale * self.ranges[x].scale
            bias = bias and quantisation.quantise_bias(bias, bias_scale)
            weight_scheme = Quantisation(scale, 0, channels, channel_axis or 0)
            # This is the product of the other two scales as the file stores them, in float32.
            stored_scale = float(np.float32(scale) * np.float32(self.ranges[x].scale))
            bias_scheme = Quantisation(stored_scale, 0, channels)
        weight_index = self.file.constant(f"{name}.weight", weight, weight_scheme)
        if bias is None:
            return [weight_index, -1]  # An absent operand has the index -1.
        return [weight_index, self.file.constant(f"{name}.bias", bias, bias_scheme)]
