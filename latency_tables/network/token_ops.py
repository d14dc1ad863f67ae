"""The ops of transformers. They treat each pixel of an image as a token of `channels` features.

They take and give images, so that they can follow or precede convolutions. A sequence is an image
with a height of one, and a vector is a single token.
"""

from dataclasses import dataclass
from math import prod

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network.op_base import Op, Shape


def token_count(x: Shape) -> int:
    """Returns how many tokens a tensor of this shape holds."""
    return prod(x[1:])


def _require_tokens(x: Shape, what: str) -> None:
    if len(x) not in (1, 3):
        raise InputError(f"{what} needs an image or a vector, and its input has shape {x}")


@dataclass(frozen=True)
class LayerNorm(Op):
    """Normalises each token's channels, and then scales and shifts each channel."""

    eps: float = 1e-5

    counts_as_activation = True
    in_place = True

    def output(self, *inputs: Shape) -> Shape:
        _require_tokens(inputs[0], "a layer norm")
        return inputs[0]

    def weights(self, x: Shape) -> dict[str, Shape]:
        return {"weight": (x[0],), "bias": (x[0],)}


@dataclass(frozen=True)
class MatMul(Op):
    """Applies one linear layer to every token.

    It computes what a 1x1 convolution does, but runtimes have another kernel for it.
    """

    features: int
    bias: bool = True

    counts_as_activation = True

    def output(self, *inputs: Shape) -> Shape:
        _require_tokens(inputs[0], "a matmul")
        return (self.features, *inputs[0][1:])

    def weights(self, x: Shape) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"weight": (self.features, x[0])}
        if self.bias:
            shapes["bias"] = (self.features,)
        return shapes

    def macs(self, x: Shape) -> int:
        return self.features * prod(x)


@dataclass(frozen=True)
class Attention(Op):
    """Multi-head scaled dot-product attention, in which every token attends to all tokens.

    Its inputs are the queries, the keys and the values. The projections that make them, and the
    one that follows, are `MatMul` ops of their own.
    """

    heads: int

    input_count = 3
    counts_as_activation = True

    def output(self, *inputs: Shape) -> Shape:
        x = inputs[0]
        if len(x) != 3 or len(set(inputs)) > 1:
            raise InputError(f"attention needs three images of one shape, not {listing(inputs)}")
        if type(self.heads) is not int or self.heads < 1 or x[0] % self.heads:
            raise InputError(f"{excerpt(self.heads)} heads do not divide {x[0]} channels")
        return x

    def head_size(self, x: Shape) -> int:
        """Returns how many channels each head works on."""
        return x[0] // self.heads

    def macs(self, x: Shape) -> int:
        # One product makes the scores, and another of the same size mixes the values.
        return 2 * token_count(x) ** 2 * x[0]

    def scratch_elements(self, x: Shape) -> int:
        return self.heads * token_count(x) ** 2
