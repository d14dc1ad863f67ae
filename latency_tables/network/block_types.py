"""The built-in types of block.

Each type is a function that adds its ops to a builder. The arguments after the builder are the
parameters that a space's layer may give. To add a type, write its function and add it to
`BLOCK_TYPES`. Leave it out of `RESERVED_BLOCK_TYPES`, or a space that already has a block of that
name would no longer load.
"""

from collections.abc import Callable
from dataclasses import replace

from latency_tables.errors import InputError, excerpt
from latency_tables.network import ops
from latency_tables.network.graph import BlockBuilder
from latency_tables.network.token_blocks import TOKEN_BLOCK_TYPES

Size = int | tuple[int, int]
"""One side of a square, or a height and a width."""

INPUT = 0
"""The number of the tensor that is a block's input."""
FLAGS = ("bn", "bias", "se", "smooth", "pool", "optional", "norm_first")
"""The parameters of blocks and of steps that are true or false."""
FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_MAX_SIZE = 4096
_CHANNEL_STEP = 8
_SQUEEZE_RATIO = 4


def round_channels(channels: float) -> int:
    """Returns the nearest multiple of 8, or the next one up if that would lose over a tenth."""
    rounded = int(channels + _CHANNEL_STEP / 2) // _CHANNEL_STEP * _CHANNEL_STEP
    rounded = max(rounded, _CHANNEL_STEP)
    return rounded + _CHANNEL_STEP if rounded < 0.9 * channels else rounded


def conv(
    builder: BlockBuilder,
    out: int,
    kernel: Size = 1,
    stride: Size = 1,
    act: str | None = None,
    groups: int = 1,
    dilation: Size = 1,
    bn: bool = True,
    bias: bool = False,
    eps: float = 1e-5,
    *,
    name: str = "conv",
    source: int | None = None,
) -> None:
    """Adds a convolution that keeps the size but for its stride, a batch norm and an activation.

    Other block types call this with a `name` for its nodes, and with the tensor that it reads as
    `source` if that is not the latest one.
    """
    op = ops.Conv(out, _pair(kernel), _pair(stride), dilation=_pair(dilation), groups=groups)
    op = replace(op, padding=_padding_around(op.span), bias=bias)
    builder.add(name, op, builder.last if source is None else source)
    if bn:
        builder.add(f"{name}_bn", ops.BatchNorm(eps))
    if act:
        builder.add(f"{name}_act", ops.Activation(act))


def mbconv(
    builder: BlockBuilder,
    out: int,
    kernel: int,
    expand: float,
    stride: int = 1,
    act: str = "relu",
    se: bool = False,
    eps: float = 1e-5,
) -> None:
    """Adds MobileNet's inverted residual. At an expansion of 1 it has no first convolution."""
    channels = builder.shape[0]
    if expand != 1:
        conv(builder, round_channels(round(channels * expand)), act=act, eps=eps, name="expand")
    middle = builder.shape[0]
    conv(builder, middle, kernel, stride, act, groups=middle, eps=eps, name="depthwise")
    if se:
        _squeeze_excite(builder)
    conv(builder, out, eps=eps, name="project")
    if stride == 1 and channels == out:
        builder.add("add", ops.Add(), builder.last, INPUT)


def fbnet(
    builder: BlockBuilder, out: int, kernel: int, expand: int, stride: int = 1, groups: int = 1
) -> None:
    """Adds FBNet's block: three convolutions, and a shuffle when the 1x1 ones are grouped."""
    channels = builder.shape[0]
    middle = channels * expand
    conv(builder, middle, act="relu", groups=groups, name="expand")
    if groups > 1:
        builder.add("shuffle", ops.Shuffle(groups))
    conv(builder, middle, kernel, stride, "relu", groups=middle, name="depthwise")
    conv(builder, out, groups=groups, name="project")
    if stride == 1 and channels == out:
        builder.add("add", ops.Add(), builder.last, INPUT)


def skip(builder: BlockBuilder, out: int, stride: int = 1) -> None:
    """Adds nothing at all, or a 1x1 convolution where the shape has to change."""
    if stride != 1 or builder.shape[0] != out:
        conv(builder, out, stride=stride, act="relu")


def bottleneck(builder: BlockBuilder, out: int, expand: float, stride: int = 1) -> None:
    """Adds ResNet-D's bottleneck, whose shortcut averages before it projects."""
    shape = builder.shape
    middle = round_channels(round(out * expand))
    conv(builder, middle, act="relu", name="reduce")
    conv(builder, middle, 3, stride, "relu", name="spatial")
    conv(builder, out, name="project")
    branch, shortcut = builder.last, INPUT
    if stride != 1:
        window, overhang = (stride, stride), (0, 0, -shape[1] % stride, -shape[2] % stride)
        shortcut = builder.add("pool", ops.MeanPool(window, window, overhang), INPUT)
    if stride != 1 or shape[0] != out:
        conv(builder, out, name="shortcut", source=shortcut)
        shortcut = builder.last
    builder.add("add", ops.Add(), branch, shortcut)
    activation(builder, "relu")


def basic(
    builder: BlockBuilder, out: int, kernel: int = 3, expand: float = 1, stride: int = 1
) -> None:
    """Adds the CIFAR ResNet's block, whose shortcut has no weights."""
    channels = builder.shape[0]
    conv(builder, round_channels(out * expand), kernel, stride, "relu", name="first")
    conv(builder, out, kernel, name="second")
    branch, shortcut = builder.last, INPUT
    if stride != 1 or channels != out:
        shortcut = builder.add("shortcut", ops.Shortcut(out, stride), INPUT)
    builder.add("add", ops.Add(), branch, shortcut)
    activation(builder, "relu")


def residual_conv(builder: BlockBuilder, kernel: int, act: str) -> None:
    """Adds a convolution that keeps the shape, and sums its result with the input."""
    conv(builder, builder.shape[0], kernel, act=act)
    builder.add("add", ops.Add(), builder.last, INPUT)


def separable(
    builder: BlockBuilder,
    out: int,
    kernel: Size = 3,
    stride: Size = 1,
    act: str = "relu",
    dilation: Size = 1,
) -> None:
    """Adds a depthwise convolution and then a 1x1 one."""
    channels = builder.shape[0]
    conv(builder, channels, kernel, stride, act, channels, dilation, name="depthwise")
    conv(builder, out, act=act, name="pointwise")


def max_pool(builder: BlockBuilder, kernel: Size, stride: Size = 1) -> None:
    """Adds a max pool that is padded equally on opposite sides, as torch pads."""
    top, left, _, _ = _padding_around(_pair(kernel))
    builder.add("pool", ops.MaxPool(_pair(kernel), _pair(stride), (top, left, top, left)))


def mean_pool(builder: BlockBuilder, kernel: Size, stride: Size = 1) -> None:
    """Adds an average pool that is padded as TFLite's SAME pads."""
    padding = ops.same_padding(builder.shape, _pair(kernel), _pair(stride))
    builder.add("pool", ops.MeanPool(_pair(kernel), _pair(stride), padding))


def global_mean(builder: BlockBuilder) -> None:
    """Adds the mean of each channel, which leaves an image of one pixel."""
    builder.add("mean", ops.GlobalMean())


def window_mean(builder: BlockBuilder) -> None:
    """Adds a global mean as one pooling window, which CNAS counts differently."""
    window = (builder.shape[1], builder.shape[2])
    builder.add("pool", ops.MeanPool(window, window))


def upsample(builder: BlockBuilder, factor: Size = 2, smooth: bool = False) -> None:
    """Adds an enlargement, which is bilinear if `smooth` and otherwise repeats pixels."""
    builder.add("upsample", ops.Upsample(_pair(factor), bool(smooth)))


def identity(builder: BlockBuilder) -> None:
    """Adds nothing, so that having no block can be one option among others."""


def activation(builder: BlockBuilder, act: str) -> None:
    """Adds one of `ops.ACTIVATIONS`."""
    builder.add("act", ops.Activation(act))


def batch_norm(builder: BlockBuilder, eps: float = 1e-5) -> None:
    """Adds a batch norm alone."""
    builder.add("bn", ops.BatchNorm(eps))


def shuffle(builder: BlockBuilder, groups: int) -> None:
    """Adds ShuffleNet's channel shuffle."""
    builder.add("shuffle", ops.Shuffle(groups))


def take(builder: BlockBuilder, start: int, stop: int) -> None:
    """Keeps only the channels from `start` up to `stop`."""
    builder.add("take", ops.Take(start, stop))


def linear(builder: BlockBuilder, out: int, act: str | None = None) -> None:
    """Adds a fully connected layer, on a vector or on an image of one pixel."""
    if len(builder.shape) > 1:
        builder.add("flatten", ops.Flatten())
    builder.add("linear", ops.Linear(out))
    if act:
        activation(builder, act)


def classifier(builder: BlockBuilder, classes: int, pool: bool = True) -> None:
    """Adds a global mean, unless `pool` is false, and a fully connected layer."""
    if pool:
        global_mean(builder)
    linear(builder, classes)


# No block of a user's own may have one of these names.
RESERVED_BLOCK_TYPES: dict[str, Callable[..., None]] = {
    add_block.__name__: add_block
    for add_block in (
        *(conv, separable, residual_conv, mbconv, fbnet, basic, bottleneck, skip, identity),
        *(max_pool, mean_pool, global_mean, window_mean, upsample),
        *(activation, batch_norm, shuffle, take, linear, classifier),
    )
}
# Users often call a block of their own `attention`, so theirs comes before a type of that name.
BLOCK_TYPES = RESERVED_BLOCK_TYPES | TOKEN_BLOCK_TYPES


def read_flag(name: str, value: object) -> object:
    """Returns true or false for a word such as `no`, which Python would otherwise take as true."""
    if not isinstance(value, str):
        return value
    if value not in FLAG_WORDS:
        raise InputError(f"{name} is true or false, not {excerpt(value)}")
    return FLAG_WORDS[value]


def _squeeze_excite(builder: BlockBuilder) -> None:
    """Scales each channel of the latest tensor by a factor that is computed from all of them."""
    image, channels = builder.last, builder.shape[0]
    builder.add("se_mean", ops.GlobalMean())
    builder.add("se_reduce", ops.Conv(round_channels(channels // _SQUEEZE_RATIO), bias=True))
    builder.add("se_act", ops.Activation("relu"))
    builder.add("se_expand", ops.Conv(channels, bias=True))
    gate = builder.add("se_gate", ops.Activation("hsigmoid"))
    builder.add("se_scale", ops.Scale(), image, gate)


def _pair(size: Size) -> ops.Pair:
    """Checks a size, and returns it as a height and a width."""
    height, width = size if isinstance(size, tuple) else (size, size)
    if not all(type(side) is int and 1 <= side <= _MAX_SIZE for side in (height, width)):
        raise InputError(f"{excerpt(size)} is no size: give a whole number, or [height, width]")
    return height, width


def _padding_around(window: ops.Pair) -> ops.Padding:
    """Returns the padding that keeps an image's size, with any odd pixel at the far edge."""
    height, width = window
    return (height - 1) // 2, (width - 1) // 2, height // 2, width // 2
