"""The block types of transformers, in which each pixel is a token.

Each function adds one block's nodes to a builder. Its other parameters come from a space's layer.
"""

from collections.abc import Callable
from math import isfinite

from latency_tables.errors import InputError, excerpt
from latency_tables.network import ops
from latency_tables.network.graph import BlockBuilder


def layer_norm(builder: BlockBuilder, eps: float = 1e-5) -> None:
    """Adds a layer norm over each token's channels."""
    builder.add("norm", _norm(eps))


def matmul(builder: BlockBuilder, out: int, act: str | None = None, bias: bool = True) -> None:
    """Adds a linear layer that is applied to every token, and perhaps an activation."""
    builder.add("matmul", ops.MatMul(out, _flag("bias", bias)))
    if act:
        builder.add("act", ops.Activation(act))


def attention(builder: BlockBuilder, heads: int, bias: bool = True) -> None:
    """Adds multi-head self-attention, with its four projections and no residual connection.

    `bias` is for the queries, keys and values. The last projection always has one.
    """
    source, width = builder.last, builder.shape[0]
    projection = ops.MatMul(width, _flag("bias", bias))
    projected = [builder.add(name, projection, source) for name in ("query", "key", "value")]
    builder.add("attention", ops.Attention(heads), *projected)
    builder.add("mix", ops.MatMul(width))


def transformer(
    builder: BlockBuilder,
    heads: int,
    expand: float = 4,
    act: str = "gelu",
    norm_first: bool = True,
    bias: bool = True,
    eps: float = 1e-5,
) -> None:
    """Adds an encoder layer: attention and then a two-layer perceptron, each with a residual.

    The perceptron is `expand` times as wide as the input. Each half has a layer norm, either
    before it as in ViT (`norm_first`), or after its residual sum as in BERT.
    """
    width, norm = builder.shape[0], _norm(eps)
    norm_first = _flag("norm_first", norm_first)

    def perceptron() -> None:
        builder.add("expand", ops.MatMul(round(width * _positive("expand", expand))))
        builder.add("act", ops.Activation(act))
        builder.add("project", ops.MatMul(width))

    def residual(name: str, add_branch: Callable[[], None]) -> None:
        """Adds a branch and its skip connection, with a norm before or after them."""
        source = builder.last
        if norm_first:
            builder.add(f"{name}_norm", norm)
        add_branch()
        builder.add(f"{name}_add", ops.Add(), source, builder.last)
        if not norm_first:
            builder.add(f"{name}_norm", norm)

    residual("attention", lambda: attention(builder, heads, bias))
    residual("mlp", perceptron)


def _norm(eps: float) -> ops.LayerNorm:
    return ops.LayerNorm(_positive("eps", eps))


def _positive(name: str, value: float) -> float:
    if type(value) not in (int, float) or not isfinite(value) or value <= 0:
        raise InputError(f"{name} is a number above zero, not {excerpt(value)}")
    return value


def _flag(name: str, value: bool) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} is true or false, not {excerpt(value)}")
    return bool(value)


TOKEN_BLOCK_TYPES: dict[str, Callable[..., None]] = {
    make.__name__: make for make in (layer_norm, matmul, attention, transformer)
}
