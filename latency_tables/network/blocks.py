"""The block types that spaces are made of, and the recipe that names one block."""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import ops, steps
from latency_tables.network.graph import Block, BlockBuilder, Network
from latency_tables.network.ops import Shape

Size = int | tuple[int, int]  # a square, or height and width
DEFINITION = "definition"  # the parameter that holds a block of the user's own, as JSON


def round_channels(channels: float) -> int:
    """The nearest multiple of 8, or the next one up if that loses over a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


def _pair(size: Size) -> ops.Pair:
    height, width = size if isinstance(size, tuple) else (size, size)
    if not all(type(side) is int and 1 <= side <= 4096 for side in (height, width)):
        raise InputError(f"{excerpt(size)} is no size: give a whole number, or [height, width]")
    return height, width


def _around(span: ops.Pair) -> ops.Padding:
    return (span[0] - 1) // 2, (span[1] - 1) // 2, span[0] // 2, span[1] // 2


def conv(
    b: BlockBuilder,
    out: int,
    kernel: Size = 1,
    stride: Size = 1,
    act: str | None = None,
    groups: int = 1,
    dilation: Size = 1,
    bn: bool = True,
    bias: bool = False,
    eps: float = 1e-5,
    name: str = "conv",
    source: int | None = None,
) -> None:
    """A convolution that keeps the size but for its stride, then BN and an activation."""
    op = ops.Conv(out, _pair(kernel), _pair(stride), dilation=_pair(dilation), groups=groups)
    op = replace(op, padding=_around(op.span), bias=bias)
    b.add(name, op, b.last if source is None else source)
    if bn:
        b.add(f"{name}_bn", ops.BatchNorm(eps))
    if act:
        b.add(f"{name}_act", ops.Activation(act))


def _squeeze_excite(b: BlockBuilder) -> None:
    image, channels = b.last, b.shape[0]
    b.add("se_mean", ops.GlobalMean())
    b.add("se_reduce", ops.Conv(round_channels(channels // 4), bias=True))
    b.add("se_act", ops.Activation("relu"))
    b.add("se_expand", ops.Conv(channels, bias=True))
    b.add("se_scale", ops.Scale(), image, b.add("se_gate", ops.Activation("hsigmoid")))


def mbconv(
    b: BlockBuilder,
    out: int,
    kernel: int,
    expand: float,
    stride: int = 1,
    act: str = "relu",
    se: bool = False,
    eps: float = 1e-5,
) -> None:
    """MobileNet's inverted residual. At expansion 1 it has no first convolution."""
    x = b.shape
    if expand != 1:
        conv(b, round_channels(round(x[0] * expand)), act=act, eps=eps, name="expand")
    middle = b.shape[0]
    conv(b, middle, kernel, stride, act, groups=middle, eps=eps, name="depthwise")
    if se:
        _squeeze_excite(b)
    conv(b, out, eps=eps, name="project")
    if stride == 1 and x[0] == out:
        b.add("add", ops.Add(), b.last, 0)


def fbnet(
    b: BlockBuilder, out: int, kernel: int, expand: int, stride: int = 1, groups: int = 1
) -> None:
    """FBNet's block: always three convolutions, with a shuffle when the 1x1 ones are grouped."""
    x = b.shape
    middle = x[0] * expand
    conv(b, middle, act="relu", groups=groups, name="expand")
    if groups > 1:
        b.add("shuffle", ops.Shuffle(groups))
    conv(b, middle, kernel, stride, "relu", groups=middle, name="depthwise")
    conv(b, out, groups=groups, name="project")
    if stride == 1 and x[0] == out:
        b.add("add", ops.Add(), b.last, 0)


def skip(b: BlockBuilder, out: int, stride: int = 1) -> None:
    """Nothing at all, or a 1x1 convolution where the shape has to change."""
    if stride != 1 or b.shape[0] != out:
        conv(b, out, stride=stride, act="relu")


def bottleneck(b: BlockBuilder, out: int, expand: float, stride: int = 1) -> None:
    """ResNet-D's bottleneck: the shortcut averages before it projects."""
    x = b.shape
    middle = round_channels(round(out * expand))
    conv(b, middle, act="relu", name="reduce")
    conv(b, middle, 3, stride, "relu", name="spatial")
    conv(b, out, name="project")
    branch, shortcut = b.last, 0
    if stride != 1:
        overhang = (0, 0, -x[1] % stride, -x[2] % stride)
        shortcut = b.add("pool", ops.MeanPool((stride, stride), (stride, stride), overhang), 0)
    if stride != 1 or x[0] != out:
        conv(b, out, name="shortcut", source=shortcut)
        shortcut = b.last
    b.add("add", ops.Add(), branch, shortcut)
    b.add("act", ops.Activation("relu"))


def basic(b: BlockBuilder, out: int, kernel: int = 3, expand: float = 1, stride: int = 1) -> None:
    """The CIFAR ResNet's block, whose shortcut has no weights."""
    x = b.shape
    conv(b, round_channels(out * expand), kernel, stride, "relu", name="first")
    conv(b, out, kernel, name="second")
    branch, shortcut = b.last, 0
    if stride != 1 or x[0] != out:
        shortcut = b.add("shortcut", ops.Shortcut(out, stride), 0)
    b.add("add", ops.Add(), branch, shortcut)
    b.add("act", ops.Activation("relu"))


def window_mean(b: BlockBuilder) -> None:
    """A global mean as one pooling window, which CNAS counts differently."""
    window = (b.shape[1], b.shape[2])
    b.add("pool", ops.MeanPool(window, window))


def residual_conv(b: BlockBuilder, kernel: int, act: str) -> None:
    conv(b, b.shape[0], kernel, act=act)
    b.add("add", ops.Add(), b.last, 0)


def separable(
    b: BlockBuilder, out: int, kernel: Size = 3, stride: Size = 1, act: str = "relu",
    dilation: Size = 1,
) -> None:  # fmt: skip
    channels = b.shape[0]
    conv(b, channels, kernel, stride, act, channels, dilation, name="depthwise")
    conv(b, out, act=act, name="pointwise")


def max_pool(b: BlockBuilder, kernel: Size, stride: Size = 1) -> None:
    top, left = _around(_pair(kernel))[:2]
    b.add("pool", ops.MaxPool(_pair(kernel), _pair(stride), (top, left, top, left)))


def mean_pool(b: BlockBuilder, kernel: Size, stride: Size = 1) -> None:
    window = _pair(kernel), _pair(stride)
    b.add("pool", ops.MeanPool(*window, ops.same_padding(b.shape, *window)))


def upsample(b: BlockBuilder, factor: Size = 2, smooth: bool = False) -> None:
    b.add("upsample", ops.Upsample(_pair(factor), bool(smooth)))


def identity(b: BlockBuilder) -> None:
    """No block at all, as one option among others."""


def activation(b: BlockBuilder, act: str) -> None:
    b.add("act", ops.Activation(act))


def batch_norm(b: BlockBuilder, eps: float = 1e-5) -> None:
    b.add("bn", ops.BatchNorm(eps))


def shuffle(b: BlockBuilder, groups: int) -> None:
    b.add("shuffle", ops.Shuffle(groups))


def take(b: BlockBuilder, start: int, stop: int) -> None:
    b.add("take", ops.Take(start, stop))


def linear(b: BlockBuilder, out: int, act: str | None = None) -> None:
    if len(b.shape) > 1:
        b.add("flatten", ops.Flatten())
    b.add("linear", ops.Linear(out))
    if act:
        activation(b, act)


def global_mean(b: BlockBuilder) -> None:
    b.add("mean", ops.GlobalMean())


def classifier(b: BlockBuilder, classes: int, pool: bool = True) -> None:
    if pool:
        global_mean(b)
    linear(b, classes)


BLOCK_TYPES: dict[str, Callable[..., None]] = {
    make.__name__: make
    for make in (conv, mbconv, fbnet, skip, bottleneck, residual_conv, max_pool, global_mean,
                 classifier, basic, window_mean, separable, mean_pool, upsample, activation,
                 batch_norm, shuffle, take, linear, identity)
}  # fmt: skip


class Recipe(NamedTuple):
    """A block by type, parameters and input shape. It survives a round trip through JSON."""

    block: str
    params: tuple[tuple[str, Any], ...]
    input: Shape

    @classmethod
    def of(cls, block: str, params: Any, shape: Iterable[int]) -> "Recipe":
        fixed = {k: tuple(v) if isinstance(v, list) else v for k, v in dict(params).items()}
        return cls(block, tuple(sorted(fixed.items())), tuple(shape))

    @property
    def shown(self) -> dict[str, Any]:
        return {name: value for name, value in self.params if name != DEFINITION}


@lru_cache(maxsize=16_384)
def make_block(recipe: Recipe) -> Block:
    params = dict(recipe.params)
    builder = BlockBuilder(recipe.input, swap := params.pop("swap", ""))
    try:
        if DEFINITION in params:
            steps.follow(builder, json.loads(params.pop(DEFINITION)), params, partial(_part, swap))
        elif recipe.block in BLOCK_TYPES:
            BLOCK_TYPES[recipe.block](builder, **params)
        else:
            raise InputError(
                f"unknown block {excerpt(recipe.block)}; there are {listing(BLOCK_TYPES)}"
            )
    except InputError:
        raise
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        make = None if recipe.params != tuple(recipe.shown.items()) else BLOCK_TYPES[recipe.block]
        takes = f"; it takes {listing(_parameters(make))}" if make else ""
        raise InputError(f"{recipe.block} cannot be made of {excerpt(params)} on shape "
                         f"{recipe.input} ({error}){takes}") from error  # fmt: skip
    return builder.block()


def _parameters(make: Callable[..., None]) -> list[str]:
    return [
        name for name in inspect.signature(make).parameters if name not in ("b", "name", "source")
    ]


def _part(swap: str, block: str, params: dict[str, Any], shape: Shape) -> Block:
    return make_block(Recipe.of(block, params | {"swap": swap}, shape))


def make_network(recipes: Iterable[Recipe]) -> Network:
    return Network(tuple(map(make_block, recipes)))
