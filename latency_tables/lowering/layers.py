"""A network as the flat list of weighted layers that every lowering starts from."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latency_tables.errors import InputError
from latency_tables.network import ops
from latency_tables.network.graph import Network
from latency_tables.network.ops import Shape

Array = NDArray[np.float32]
# Named `<block number>.<node>.<weight|bias|running_mean|running_var>`, shaped as in torch.
Weights = Mapping[str, Array]

INPUT = "input"
_CLAMPS = (ops.Activation("relu"), ops.Activation("relu6"))

# Timing needs no particular values, so generated weights repeat this. A prime length keeps the
# rows of a kernel distinct; a short one lets a model compress a hundredfold on its way to a phone.
_PATTERN = np.random.default_rng(0).standard_normal(4093).astype(np.float32)
_PATTERN -= _PATTERN.mean()


@dataclass(frozen=True)
class Tensor:
    """Weights, either given or generated on demand so that they are written only once."""

    shape: Shape
    given: Array | None = None
    scale: float = 1.0

    def values(self) -> Array:
        if self.given is not None:
            return self.given
        size = prod(self.shape)
        return np.tile(self.period(), size // len(_PATTERN) + 1)[:size].reshape(self.shape)

    def period(self) -> Array:
        """Values that, repeated, fill the tensor."""
        return _PATTERN * np.float32(self.scale) if self.given is None else self.given.ravel()


@dataclass(frozen=True)
class Layer:
    name: str  # also the name of its output
    op: ops.Op
    inputs: tuple[str, ...]
    x: Shape  # of the first input
    y: Shape
    weight: Tensor | None = None
    bias: Tensor | None = None

    def refusal(self, runtime: str) -> InputError:
        if isinstance(self.op, ops.Exported):
            return InputError(
                f"a block exported from a torch module runs as ONNX, not on {runtime}"
            )
        return InputError(f"{runtime} has no lowering for {self.op}")


def unrolled(network: Network) -> list[Layer]:
    """Every node of every block, with no weights yet."""
    layers: list[Layer] = []
    for number, block in enumerate(network.blocks):
        names = [layers[-1].name if layers else INPUT]
        for node, x, y in block.walk():
            names.append(f"{number}.{node.name}")
            layers.append(Layer(names[-1], node.op, tuple(names[t] for t in node.inputs), x, y))
    return layers


def sole_readers(layers: list[Layer]) -> dict[str, Layer]:
    """The layer that reads each tensor, where only one does."""
    uses = Counter(name for layer in layers for name in layer.inputs)
    return {name: layer for layer in layers for name in layer.inputs if uses[name] == 1}


def pieces(period: NDArray[Any], size: int) -> list[bytes]:
    """Byte strings that, joined, are `size` elements of the repeated period."""
    whole, rest = divmod(size, len(period))
    return [period.tobytes()] * whole + [period[:rest].tobytes()]


def fused(layers: list[Layer], hosts: tuple[type[ops.Op], ...]) -> Iterator[tuple[Layer, Layer]]:
    """Each layer with the last layer it stands for: itself, or the ReLU that it absorbs."""
    reader, absorbed = sole_readers(layers), set()
    for layer in layers:
        following = reader.get(layer.name)
        if layer.name in absorbed:
            continue
        if following and isinstance(layer.op, hosts) and following.op in _CLAMPS:
            absorbed.add(following.name)
            yield layer, following
        else:
            yield layer, layer


def folded(network: Network, weights: Weights | None = None) -> list[Layer]:
    """Layers for inference: BN is folded away, and every convolution has a weight and a bias."""
    layers = unrolled(network)
    reader = sole_readers(layers)
    merged: dict[str, str] = {}
    result = []
    for layer in layers:
        if layer.name in merged:
            continue
        layer = replace(layer, inputs=tuple(merged.get(name, name) for name in layer.inputs))
        norm = None
        if isinstance(layer.op, ops.BatchNorm):
            norm, layer = layer, replace(layer, op=ops.Conv(layer.x[0], groups=layer.x[0]))
        elif isinstance(layer.op, ops.Conv):
            following = reader.get(layer.name)
            if following and isinstance(following.op, ops.BatchNorm):
                norm, merged[following.name] = following, layer.name
        if isinstance(layer.op, ops.Conv | ops.Linear):
            if weights is None:
                layer = _generated(layer, reader.get((norm or layer).name))
            else:
                layer = _loaded(layer, norm, weights)
        result.append(layer)
    return result


def _generated(layer: Layer, reader: Layer | None) -> Layer:
    # Keep activations near 1: make up for what an activation removes, and damp residual branches.
    op = reader.op if reader else None
    gain = (
        1.4
        if isinstance(op, ops.Activation | ops.Polynomial)
        else 0.5
        if isinstance(op, ops.Add)
        else 1.0
    )
    shape = layer.op.weights(layer.x)["weight"]
    weight = Tensor(shape, scale=gain / sqrt(prod(shape[1:])))
    return replace(layer, weight=weight, bias=Tensor(shape[:1], scale=0.2))


def _loaded(layer: Layer, norm: Layer | None, weights: Weights) -> Layer:
    def get(name: str, shape: Shape) -> Array:
        if name not in weights or tuple(weights[name].shape) != shape:
            raise InputError(f"the weights need a tensor {name!r} of shape {shape}")
        return np.asarray(weights[name], dtype=np.float32)

    shapes = layer.op.weights(layer.x)
    shape, channels = shapes["weight"], shapes["weight"][:1]
    alone = norm is not None and norm.name == layer.name
    weight = np.ones(shape, np.float32) if alone else get(f"{layer.name}.weight", shape)
    bias = get(f"{layer.name}.bias", channels) if "bias" in shapes else np.zeros(channels, "f4")
    if norm and isinstance(norm.op, ops.BatchNorm):
        gamma, beta, mean, variance = (
            get(f"{norm.name}.{part}", channels)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        factor = gamma / np.sqrt(variance + np.float32(norm.op.eps))
        weight, bias = weight * factor[:, None, None, None], (bias - mean) * factor + beta
    return replace(layer, weight=Tensor(shape, weight), bias=Tensor(channels, bias))
