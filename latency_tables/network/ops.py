"""Layout-neutral ops. Each knows its output shape, its weights and its arithmetic."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from latency_tables.errors import InputError, listing

# (channels, height, width), or (features,) once flattened. Batch and dtype belong to the target.
Shape = tuple[int, ...]
Pair = tuple[int, int]
Padding = tuple[int, int, int, int]  # top, left, bottom, right

ACTIVATIONS = ("relu", "relu6", "hswish", "hsigmoid", "sigmoid", "silu", "gelu", "tanh", "softmax")


@dataclass(frozen=True)
class Op:
    """Defaults suit an op that keeps its input's shape and has no weights."""

    counts_as_activation: ClassVar[bool] = False
    in_place: ClassVar[bool] = False  # may overwrite its first input

    def output(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def weights(self, x: Shape) -> dict[str, Shape]:
        """Trainable tensors by name, shaped as torch shapes them."""
        return {}

    def macs(self, x: Shape) -> int:
        return 0

    def elementwise_macs(self, x: Shape) -> int:
        """What CNAS counts on top of `macs`."""
        return 0


def _slide(x: Shape, span: Pair, stride: Pair, padding: Padding) -> Pair:
    if len(x) != 3:
        raise InputError(f"a window needs an image, and its input has shape {x}")
    height = (x[1] + padding[0] + padding[2] - span[0]) // stride[0] + 1
    width = (x[2] + padding[1] + padding[3] - span[1]) // stride[1] + 1
    if min(height, width) < 1:
        raise InputError(f"a {span[0]}x{span[1]} window does not fit an input of shape {x}")
    return height, width


def same_padding(x: Shape, span: Pair, stride: Pair) -> Padding:
    """The least that gives ceil(size / stride) outputs, with any odd pixel at the far edge."""
    down, across = (
        max((-(-size // step) - 1) * step + extent - size, 0)
        for size, step, extent in zip(x[1:], stride, span, strict=True)
    )
    return down // 2, across // 2, down - down // 2, across - across // 2


@dataclass(frozen=True)
class Conv(Op):
    channels: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = False

    counts_as_activation = True

    @property
    def span(self) -> Pair:
        """The window's extent once dilated."""
        (height, width), (down, across) = self.kernel, self.dilation
        return (height - 1) * down + 1, (width - 1) * across + 1

    def is_depthwise(self, x: Shape) -> bool:
        return 1 < self.groups == x[0]

    def output(self, *inputs: Shape) -> Shape:
        x = inputs[0]
        if x[0] % self.groups or self.channels % self.groups:
            raise InputError(f"{self.groups} groups do not divide {x[0]} and {self.channels}")
        return (self.channels, *_slide(x, self.span, self.stride, self.padding))

    def weights(self, x: Shape) -> dict[str, Shape]:
        weight: dict[str, Shape] = {"weight": (self.channels, x[0] // self.groups, *self.kernel)}
        return weight | {"bias": (self.channels,)} if self.bias else weight

    def macs(self, x: Shape) -> int:
        return prod(self.output(x)) * (x[0] // self.groups) * prod(self.kernel)


@dataclass(frozen=True)
class Linear(Op):
    features: int

    counts_as_activation = True

    def output(self, *inputs: Shape) -> Shape:
        if len(inputs[0]) != 1:
            raise InputError(f"a linear layer needs a flat input, not shape {inputs[0]}")
        return (self.features,)

    def weights(self, x: Shape) -> dict[str, Shape]:
        return {"weight": (self.features, x[0]), "bias": (self.features,)}

    def macs(self, x: Shape) -> int:
        return self.features * x[0]


@dataclass(frozen=True)
class BatchNorm(Op):
    eps: float = 1e-5

    counts_as_activation = True
    in_place = True

    def weights(self, x: Shape) -> dict[str, Shape]:
        return {"weight": (x[0],), "bias": (x[0],)}


@dataclass(frozen=True)
class Activation(Op):
    kind: str

    in_place = True

    def __post_init__(self) -> None:
        if self.kind not in ACTIVATIONS:
            raise InputError(f"unknown activation {self.kind!r}; there are {listing(ACTIVATIONS)}")

    def elementwise_macs(self, x: Shape) -> int:
        return prod(x) if self.kind in ("hswish", "silu", "gelu") else 0


@dataclass(frozen=True)
class Polynomial(Op):
    """ax² + bx + c: an activation made of additions and multiplications."""

    a: float
    b: float
    c: float

    in_place = True

    def elementwise_macs(self, x: Shape) -> int:
        return 2 * prod(x)


@dataclass(frozen=True)
class Shortcut(Op):
    """Keeps every `stride`-th pixel, and adds channels of zeros equally on both sides."""

    channels: int
    stride: int

    def margins(self, x: Shape) -> Pair:
        extra = self.channels - x[0]
        return extra // 2, extra - extra // 2

    def output(self, *inputs: Shape) -> Shape:
        if self.channels < inputs[0][0]:
            raise InputError(f"zeros cannot take {inputs[0][0]} channels down to {self.channels}")
        return (self.channels, *_slide(inputs[0], (1, 1), (self.stride,) * 2, (0, 0, 0, 0)))


@dataclass(frozen=True)
class Add(Op):
    in_place = True

    def output(self, *inputs: Shape) -> Shape:
        if inputs[0] != inputs[1]:
            raise InputError(f"cannot add shapes {inputs[0]} and {inputs[1]}")
        return inputs[0]


@dataclass(frozen=True)
class Scale(Op):
    """Multiplies an image by one factor per channel, its second input."""

    in_place = True

    def output(self, *inputs: Shape) -> Shape:
        if inputs[1] != (inputs[0][0], 1, 1):
            raise InputError(f"cannot scale shape {inputs[0]} by shape {inputs[1]}")
        return inputs[0]

    def elementwise_macs(self, x: Shape) -> int:
        return prod(x)


@dataclass(frozen=True)
class GlobalMean(Op):
    def output(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], 1, 1)

    def elementwise_macs(self, x: Shape) -> int:
        return x[0] * x[1] + x[0]


@dataclass(frozen=True)
class Pool(Op):
    """Padding never enters the result: it is neither a candidate maximum nor part of a mean."""

    kernel: Pair
    stride: Pair
    padding: Padding = (0, 0, 0, 0)

    def output(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], *_slide(inputs[0], self.kernel, self.stride, self.padding))


@dataclass(frozen=True)
class MaxPool(Pool):
    pass


@dataclass(frozen=True)
class MeanPool(Pool):
    def elementwise_macs(self, x: Shape) -> int:
        return prod(self.output(x))


@dataclass(frozen=True)
class Flatten(Op):
    """Drops the height and width of a 1x1 image, where every layout agrees on the order."""

    in_place = True

    def output(self, *inputs: Shape) -> Shape:
        if inputs[0][1:] != (1, 1):
            raise InputError(f"only a 1x1 image can be flattened, not shape {inputs[0]}")
        return inputs[0][:1]


@dataclass(frozen=True)
class Shuffle(Op):
    """ShuffleNet's channel shuffle."""

    groups: int

    def output(self, *inputs: Shape) -> Shape:
        if len(inputs[0]) != 3 or inputs[0][0] % self.groups:
            raise InputError(f"shape {inputs[0]} cannot be shuffled in {self.groups} groups")
        return inputs[0]


@dataclass(frozen=True)
class Concat(Op):
    """Joins its inputs' channels."""

    def output(self, *inputs: Shape) -> Shape:
        if len({x[1:] for x in inputs}) > 1:
            raise InputError(f"cannot join the channels of shapes {listing(inputs)}")
        return (sum(x[0] for x in inputs), *inputs[0][1:])


@dataclass(frozen=True)
class Take(Op):
    """Keeps the channels from `start` up to `stop`."""

    start: int
    stop: int

    def output(self, *inputs: Shape) -> Shape:
        if not 0 <= self.start < self.stop <= inputs[0][0]:
            raise InputError(f"shape {inputs[0]} has no channels {self.start} to {self.stop}")
        return (self.stop - self.start, *inputs[0][1:])


@dataclass(frozen=True)
class Upsample(Op):
    factor: Pair
    smooth: bool = False  # bilinear, and not nearest

    def output(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        return channels, height * self.factor[0], width * self.factor[1]


@dataclass(frozen=True)
class Exported(Op):
    """A piece of ONNX graph, which only the ONNX lowering can write."""

    fragment: str  # see `lowering.fragments`
    result: Shape
    params: int = 0
    work: int = 0  # MACs

    counts_as_activation = True

    def output(self, *inputs: Shape) -> Shape:
        return self.result

    def weights(self, x: Shape) -> dict[str, Shape]:
        return {"weight": (self.params,)}

    def macs(self, x: Shape) -> int:
        return self.work


OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (Conv, Linear, BatchNorm, Activation, Add, Scale, GlobalMean, MaxPool, MeanPool,
               Flatten, Shuffle, Polynomial, Shortcut, Concat, Take, Upsample, Exported)
}  # fmt: skip


def describe_op(op: Op) -> dict[str, Any]:
    """The op as JSON. Defaults are left out, so a new field changes no existing key."""
    fields = op.__dataclass_fields__
    return {"op": type(op).__name__} | {
        name: value for name, value in vars(op).items() if value != fields[name].default
    }


def read_op(description: dict[str, Any]) -> Op:
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in description.items()}
    name = fields.pop("op")
    if name not in OPS:
        raise InputError(f"unknown op {name!r}; this latlab knows {listing(OPS)}")
    return OPS[name](**fields)
