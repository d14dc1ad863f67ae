"""The int8 scheme both quantised lowerings share. Ranges are fixed, since timing ignores values."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latency_tables.lowering.layers import Layer, Tensor
from latency_tables.network import ops


@dataclass(frozen=True)
class Range:
    scale: float
    zero: int  # for int8; uint8 adds 128


SIGNED = Range(1 / 16, 0)
POSITIVE = Range(1 / 32, -128)
_BY_ACTIVATION = {
    "relu": POSITIVE,
    "relu6": Range(6 / 255, -128),
    "hsigmoid": Range(1 / 255, -128),
    "sigmoid": Range(1 / 256, -128),  # TFLite fixes these three
    "softmax": Range(1 / 256, -128),
    "tanh": Range(1 / 128, 0),
}


def output_range(layer: Layer, input_range: Range) -> Range:
    if isinstance(layer.op, ops.Activation):
        return _BY_ACTIVATION.get(layer.op.kind, SIGNED)
    # Runtimes require ops that only move or pick values to keep their input's range.
    moves = isinstance(layer.op, ops.Pool | ops.Flatten | ops.Shuffle | ops.Shortcut)
    moves |= isinstance(layer.op, ops.Concat | ops.Take | ops.Upsample)
    return input_range if moves else SIGNED


def quantise_weight(weight: Tensor) -> tuple[NDArray[np.int8], float]:
    """The weight's period as symmetric int8, and its scale."""
    period = weight.period()
    scale = float(np.abs(period).max()) / 127 or 1.0
    return np.rint(period / scale).astype(np.int8), scale


def quantise_bias(bias: Tensor, scale: float) -> NDArray[np.int32]:
    return np.asarray(np.rint(bias.values() / scale), dtype=np.int32)
