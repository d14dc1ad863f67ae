"""The int8 scheme that the ONNX and TFLite lowerings share.

A stored integer q stands for the value scale * (q - zero). Timing ignores values, so each
activation gets a fixed range that suits its op, and nothing is calibrated.
"""

from dataclasses import dataclass

import numpy as np

from latency_tables.lowering.constants import Constant
from latency_tables.network import ops

INT8_MAX = 127


@dataclass(frozen=True)
class Range:
    """The values that a quantised tensor can hold."""

    scale: float
    zero: int
    """The int8 that stands for zero. For uint8, add 128."""


SIGNED = Range(1 / 16, 0)
POSITIVE = Range(1 / 32, -128)
RELU6 = Range(6 / 255, -128)
PROBABILITY = Range(1 / 256, -128)
_BY_ACTIVATION = {
    "relu": POSITIVE,
    "relu6": RELU6,
    "hsigmoid": Range(1 / 255, -128),
    # TFLite accepts no other ranges for these three.
    "sigmoid": PROBABILITY,
    "softmax": PROBABILITY,
    "tanh": Range(1 / 128, 0),
}
# Runtimes require ops that only move or pick values to keep their input's range.
_KEEP_RANGE = (ops.Pool, ops.Flatten, ops.Shuffle, ops.Shortcut, ops.Concat, ops.Take, ops.Upsample)


def output_range(op: ops.Op, input_range: Range) -> Range:
    """Returns the range of an op's output, given that of its first input."""
    if isinstance(op, ops.Activation):
        return _BY_ACTIVATION.get(op.kind, SIGNED)
    return input_range if isinstance(op, _KEEP_RANGE) else SIGNED


def quantise_weight(weight: Constant) -> tuple[Constant, float]:
    """Returns the weight as int8 with a zero of 0, and its scale."""
    scale = float(np.abs(weight.period()).max()) / INT8_MAX or 1.0
    return weight.mapped(lambda values: np.rint(values / scale), np.int8), scale


def quantise_bias(bias: Constant, scale: float) -> Constant:
    """Returns the bias as int32. Its scale is the product of the input's and the weight's."""
    return bias.mapped(lambda values: np.rint(values / scale), np.int32)
