"""The ways in which exporters spell things in ONNX, where our own lowering has only one or none.

Each gives an op for an input of shape `x`. Those that take `new` have another form from opset 18.
"""

from math import prod

from latency_tables.lowering.fragments import SOURCE, Fragment
from latency_tables.network.ops import Exported, Pair, Shape

NEW_OPSET = 20


def _start(new: bool) -> Fragment:
    return Fragment(NEW_OPSET) if new else Fragment()


def _number(f: Fragment, value: float) -> str:
    return f.constant(value, "float32")


def _reshaped(f: Fragment, x: str, *shape: int) -> str:
    return f.node("Reshape", x, f.constant((-1, *shape)))


def _linear(f: Fragment, x: str, features: int, out: int, bias: bool = True) -> str:
    product = f.node("MatMul", x, f.weight((features, out), features**-0.5))
    return f.node("Add", product, f.weight((out,))) if bias else product


def _layer_norm(f: Fragment, x: str, features: int) -> str:
    scale, bias = f.weight((features,), positive=True), f.weight((features,))
    return f.node("LayerNormalization", x, scale, bias, axis=-1)


def _gelu(f: Fragment, x: str) -> str:
    if f.opset >= NEW_OPSET:
        return f.node("Gelu", x)
    gate = f.node("Add", f.node("Erf", f.node("Div", x, _number(f, 2**0.5))), _number(f, 1))
    return f.node("Mul", f.node("Mul", x, gate), _number(f, 0.5))


def _mlp(f: Fragment, x: str, features: int, hidden: int) -> str:
    return _linear(f, _gelu(f, _linear(f, x, features, hidden)), hidden, features)


def activation(x: Shape, kind: str, new: bool) -> Exported:
    f = _start(new)
    if kind == "gelu":
        y = _gelu(f, SOURCE)
    elif kind == "leaky":
        y = f.node("LeakyRelu", SOURCE, alpha=0.1)
    elif kind == "prelu":
        y = f.node("PRelu", SOURCE, f.weight((x[0], 1, 1)))
    elif kind == "mish":
        y = f.node("Mul", SOURCE, f.node("Tanh", f.node("Softplus", SOURCE)))
    elif kind == "gated":
        y = f.node("Mul", SOURCE, f.node("HardSigmoid", SOURCE, alpha=1 / 6))
    else:  # hard swish, as older code writes it
        shifted = f.node("Add", SOURCE, _number(f, 3))
        gate = f.node("Div", f.node("Clip", shifted, _number(f, 0), _number(f, 6)), _number(f, 6))
        y = f.node("Mul", SOURCE, gate)
    return f.op(y, x)


def arithmetic(x: Shape, kind: str, per_channel: bool) -> Exported:
    f = Fragment()
    operand = f.weight((x[0], 1, 1), positive=True) if per_channel else _number(f, 1.1)
    return f.op(f.node(kind, SOURCE, operand), x)


def norm(x: Shape, kind: str) -> Exported:
    """With nothing before it that a runtime could fold it into."""
    f = Fragment()
    if kind == "layer":
        last = _layer_norm(f, f.node("Transpose", SOURCE, perm=(0, 2, 3, 1)), x[0])
        return f.op(f.node("Transpose", last, perm=(0, 3, 1, 2)), x)
    operands = [f.weight(x[:1], positive=positive) for positive in (True, False, False, True)]
    if kind == "instance":
        return f.op(f.node("InstanceNormalization", SOURCE, *operands[:2]), x)
    return f.op(f.node("BatchNormalization", SOURCE, *operands), x)


def mean(x: Shape, new: bool) -> Exported:
    f = _start(new)
    if new:
        return f.op(f.node("ReduceMean", SOURCE, f.constant((2, 3))), (x[0], 1, 1))
    return f.op(f.node("ReduceMean", SOURCE, axes=(2, 3)), (x[0], 1, 1))


def flatten(x: Shape, reshape: bool) -> Exported:
    f, size = Fragment(), x[0] * x[1] * x[2]
    return f.op(_reshaped(f, SOURCE, size) if reshape else f.node("Flatten", SOURCE), (size,))


def select(x: Shape) -> Exported:
    """Looks each channel up by its index, as an embedding does its rows."""
    f = Fragment()
    return f.op(f.node("Gather", SOURCE, f.constant(range(x[0])), axis=1), x)


def along_time(x: Shape, kernel: int, dilation: int, depthwise: bool, act: bool) -> Exported:
    """A convolution of one axis, as audio and text models have."""
    f, fan = Fragment(), 1 if depthwise else x[0]
    weight, reach = f.weight((x[0], fan, kernel), (fan * kernel) ** -0.5), kernel // 2 * dilation
    how = {"pads": (reach, reach), "dilations": (dilation,), "group": x[0] // fan}
    y = f.node("Conv", _reshaped(f, SOURCE, x[0], x[1] * x[2]), weight, f.weight(x[:1]), **how)
    return f.op(_reshaped(f, f.node("Relu", y) if act else y, *x), x, prod(x) * fan * kernel)


def pad(x: Shape, before: int, after: int, mode: str) -> Exported:
    f, grown = Fragment(), before + after
    edges = f.constant((0, 0, before, before, 0, 0, after, after))
    return f.op(f.node("Pad", SOURCE, edges, mode=mode), (x[0], x[1] + grown, x[2] + grown))


def pool(
    x: Shape, kind: str, kernel: int, stride: int, padding: int, ceil: bool, counts_padding: bool
) -> Exported:
    f, how = Fragment(), {"ceil_mode": int(ceil)}
    how |= {"count_include_pad": int(counts_padding)} if kind == "AveragePool" else {}
    window = {"kernel_shape": (kernel,) * 2, "strides": (stride,) * 2, "pads": (padding,) * 4}
    sizes = [(side + 2 * padding - kernel + ceil * (stride - 1)) // stride + 1 for side in x[1:]]
    return f.op(f.node(kind, SOURCE, **window, **how), (x[0], *sizes))


def swap_halves(x: Shape, kernel: Pair) -> Exported:
    """Splits the channels, convolves one half, and joins them again."""
    f, half = Fragment(), x[0] // 2
    f.nodes.append(("Split", [SOURCE, f.constant((x[0] - half, half))], ["a", "b"], {"axis": 1}))
    weight = f.weight((half, half, *kernel), (half * kernel[0] * kernel[1]) ** -0.5)
    worked = f.node("Conv", "b", weight, pads=(kernel[0] // 2, kernel[1] // 2) * 2)
    return f.op(f.node("Concat", f.node("Relu", worked), "a", axis=1), x)


def enlarge(x: Shape, out: int, kind: str, kernel: int) -> Exported:
    """Doubles the height and the width."""
    f = Fragment()
    if kind == "ConvTranspose":
        weight = f.weight((x[0], out, kernel, kernel), (x[0] * kernel) ** -0.5)
        window = {"strides": (2, 2), "pads": (kernel // 2 - 1,) * 4}
        y = f.node(kind, SOURCE, weight, f.weight((out,)), **window)
    else:
        wide = f.node("Conv", SOURCE, f.weight((4 * out, x[0], 1, 1), x[0] ** -0.5))
        y = f.node(kind, wide, blocksize=2, mode="CRD")
    return f.op(y, (out, 2 * x[1], 2 * x[2]))


def channel_mlp(x: Shape, hidden: int, scaled: bool, new: bool) -> Exported:
    """ConvNeXt's: a norm and two linear layers, with the channels last."""
    f = _start(new)
    y = _mlp(f, _layer_norm(f, f.node("Transpose", SOURCE, perm=(0, 2, 3, 1)), x[0]), x[0], hidden)
    y = f.node("Mul", y, f.weight(x[:1], 0.5)) if scaled else y
    return f.op(f.node("Transpose", y, perm=(0, 3, 1, 2)), x, 2 * hidden * x[0] * x[1] * x[2])


def transformer(
    x: Shape, layers: int, heads: int, hidden: int, norm_first: bool, bias: bool, new: bool
) -> Exported:
    """Each pixel is a token."""
    f, width, tokens = _start(new), x[0], x[1] * x[2]
    size = width // heads

    def attend(y: str) -> str:
        q, k, v = (
            f.node(
                "Transpose",
                _reshaped(f, _linear(f, y, width, width, bias), tokens, heads, size),
                perm=to,
            )
            for to in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
        )
        q, k = (f.node("Mul", each, _number(f, size**-0.25)) for each in (q, k))
        scores = f.node("MatMul", q, k)
        scores = scores if norm_first else f.node("Add", scores, f.weight((1, 1, 1, tokens)))
        mixed = f.node("MatMul", f.node("Softmax", scores, axis=-1), v)
        joined = _reshaped(f, f.node("Transpose", mixed, perm=(0, 2, 1, 3)), tokens, width)
        return _linear(f, joined, width, width)

    y = f.node("Transpose", _reshaped(f, SOURCE, width, tokens), perm=(0, 2, 1))
    for part in (attend, lambda y: _mlp(f, y, width, hidden)) * layers:
        y = f.node("Add", y, part(_layer_norm(f, y, width) if norm_first else y))
        y = y if norm_first else _layer_norm(f, y, width)
    macs = layers * tokens * width * (4 * width + 2 * tokens + 2 * hidden)
    return f.op(_reshaped(f, f.node("Transpose", y, perm=(0, 2, 1)), *x), x, macs)
