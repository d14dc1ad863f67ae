"""Random networks that between them hold a runtime's kernels at every likely shape.

They are made of the motifs that real networks have, at widths and sizes of their own, so that a
kernel is timed with realistic neighbours and with its weights as cold as they would be in use.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from random import Random
from typing import Any

from latency_tables.building import idioms
from latency_tables.errors import InputError
from latency_tables.network import ops
from latency_tables.network.graph import BlockBuilder, Network
from latency_tables.protocol import messages
from latency_tables.protocol.target import Target

# A net is kept if it is within limits drawn from these, so extremes are rare, but not absent.
_LEAST_MACS, _MOST_MACS, _MOST_PARAMS = (1e6, 1.2e9), (1e9, 8e9), (1e7, 8e7)
_OWN_ACTIVATIONS = {
    "relu": 30,
    "relu6": 9,
    "hswish": 7,
    "silu": 8,
    "gelu": 1,
    "tanh": 0.3,
    "poly": 0.7,
}
_EXPORTED_ACTIVATIONS = {"leaky": 4, "gated": 1, "clipped": 1, "prelu": 0.5, "mish": 0.5}


def random_net_for(seed: str, target: Target) -> Network:
    """Returns the random network of that seed, made of ops that the target can run."""
    return random_net(seed, target.abilities.model_format == "onnx" and target.precision == "fp32")


def for_target(seed: str, target: Mapping[str, Any]) -> Network:
    return random_net(
        seed, messages.model_format(target) == "onnx" and target["precision"] == "fp32"
    )


def random_net(seed: str, exported: bool) -> Network:
    """With `exported`, it also holds what only ONNX files have."""
    rng = Random(seed)
    while True:
        with suppress(InputError):  # as when a window outgrows the image
            network = _Sketch(rng, exported).draw()
            least, most, params = (
                _between(rng, *r) for r in (_LEAST_MACS, _MOST_MACS, _MOST_PARAMS)
            )
            if least < network.counts.macs < most and network.counts.params < params:
                return network


def _between(rng: Random, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


class _Sketch:
    def __init__(self, rng: Random, exported: bool) -> None:
        self.rng, self.exported = rng, exported
        self.new = self.chance(0.3)
        self.multiple = self.pick({8: 38, 16: 22, 32: 25, 4: 5, 2: 7, 1: 3})
        self.activations = _OWN_ACTIVATIONS | (_EXPORTED_ACTIVATIONS if exported else {})
        self.usual_activation = self.pick(self.activations)
        self.dilation = 1
        height = round(_between(rng, 64, 340) if self.chance(0.85) else _between(rng, 24, 700))
        width = height if self.chance(0.6) else round(height * _between(rng, 0.5, 2))
        step = self.pick({32: 6, 16: 2, 4: 1, 1: 1})
        sides = [max(round(side / step), 1) * step for side in (height, width)]
        self.b = BlockBuilder((self.pick({3: 20, 1: 1, 4: 0.5, 12: 0.5, 32: 0.5}), *sides))

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, options: dict[Any, float] | Sequence[Any]) -> Any:
        weights = list(options.values()) if isinstance(options, dict) else None
        return self.rng.choices(list(options), weights)[0]

    def round(self, channels: float, multiple: int | None = None) -> int:
        multiple = multiple or self.multiple
        return max(round(channels / multiple), 1) * multiple

    @property
    def channels(self) -> int:
        return self.b.shape[0]

    def add(self, op: ops.Op, *inputs: int) -> int:
        return self.b.add(f"n{self.b.last}", op, *inputs)

    def draw(self) -> Network:
        motifs: dict[Callable[[int, int], None], float] = {
            self.plain: 6, self.residual: 8, self.bottleneck: 14, self.inverted: 26, self.dense: 5,
            self.branches: 7, self.shuffled: 6, self.ghost: 4, self.separable: 5, self.chained: 4,
        }  # fmt: skip
        motifs |= {self.large_kernel: 6, self.attention: 4} if self.exported else {}
        usual, width = self.pick(motifs), _between(self.rng, 14, 220)
        width = 2 ** round(width).bit_length() / 2 if self.multiple == 32 else width
        growth = 2 if self.chance(0.4) else _between(self.rng, 1.3, 2.4)
        self.stem(self.round(min(width * _between(self.rng, 0.5, 2), 96), max(self.multiple, 8)))
        stages, dilated = self.pick((3, 4, 4, 4, 5)), self.chance(0.12)
        for stage in range(stages):
            stride = 1 if self.chance(0.1 if stage else 0.5) or min(self.b.shape[1:]) < 6 else 2
            if dilated and stage >= stages - self.pick((1, 2)):
                stride, self.dilation = 1, self.dilation * self.pick({2: 5, 3: 1})
            for _ in range(self.pick((1, 2, 2, 3)) + (stage > 1) * self.pick((0, 0, 1, 2))):
                (usual if self.chance(0.7) else self.pick(motifs))(self.round(width), stride)
                stride = 1
                self.shortcut()
            width = min(width * growth, 2048)
        (self.decoder if self.chance(0.1) else self.classifier)()
        return Network((self.b.block(),))

    def conv(
        self, out: int, kernel: int | ops.Pair = 1, stride: int = 1, groups: int = 1,
        act: bool = True, source: int | None = None,
    ) -> int:  # fmt: skip
        window = (kernel, kernel) if isinstance(kernel, int) else kernel
        source = self.b.last if source is None else source
        dilation = self.dilation if window == (3, 3) else 1
        padding = tuple((side - 1) // 2 * dilation for side in window * 2)
        if self.exported and window[0] == window[1] > 2 and self.chance(0.03):
            mode = self.pick(
                {"constant": 5, "reflect": min(self.b.shapes[source][1:]) > padding[0]}
            )
            source = self.add(
                idioms.pad(self.b.shapes[source], padding[0], padding[0], mode), source
            )
            padding = (0, 0, 0, 0)
        op = ops.Conv(out, window, (stride, stride), padding, (dilation, dilation), groups)  # type: ignore[arg-type]
        self.add(op, source)
        return self.activate() if act else self.b.last

    def activate(self) -> int:
        kind = self.usual_activation if self.chance(0.9) else self.pick(self.activations)
        if kind in _EXPORTED_ACTIVATIONS or (kind == "gelu" and self.exported):
            return self.add(idioms.activation(self.b.shape, kind, self.new))
        return self.add(ops.Polynomial(0.01, 0.5, 0) if kind == "poly" else ops.Activation(kind))

    def mean(self) -> None:
        spelled = self.exported and self.chance(0.9 if self.new else 0.4)
        self.add(idioms.mean(self.b.shape, self.new) if spelled else ops.GlobalMean())

    def pool(self, stride: int, source: int | None = None, kernel: int = 3) -> int:
        """Gives the size that a convolution of that stride would."""
        source, is_max = self.b.last if source is None else source, self.chance(0.5)
        x = self.b.shapes[source]
        if self.exported and stride == 1 and self.chance(0.1):
            source = self.add(idioms.pad(x, 0, kernel - 1, "constant"), source)
            ceil = self.chance(0.7)
            return self.add(idioms.pool(self.b.shape, "AveragePool", kernel, 1, 0, ceil, False))
        if self.exported and self.chance(0.6):
            kind = "MaxPool" if is_max else "AveragePool"
            ceil = kernel == stride or (stride == 1 and self.chance(0.3))
            ceil &= x[1] % 2 + x[2] % 2 > 0 or self.chance(0.5)
            form = (kernel - 1) // 2, ceil, self.chance(0.5)
            return self.add(idioms.pool(x, kind, kernel, stride, *form), source)
        window = (kernel, kernel), (stride, stride)
        padding = ops.same_padding(x, *window)
        if is_max and not self.exported and kernel % 2 and self.chance(0.6):  # as torch pads
            padding = (kernel // 2,) * 4
        return self.add((ops.MaxPool if is_max else ops.MeanPool)(*window, padding), source)

    def excite(self, probability: float) -> None:
        if self.chance(probability):
            image, channels = self.b.last, self.channels
            self.mean()
            reduced = channels / self.pick((1, 4, 4, 4, 8, 16, 24))
            self.conv(self.round(reduced, self.pick((1, 8, 8))))
            self.conv(channels, act=False)
            gate = self.add(ops.Activation(self.pick(("sigmoid", "hsigmoid"))))
            self.add(ops.Scale(), image, gate)

    def join(self, source: int, stride: int, project: bool = True) -> None:
        branch, shape = self.b.last, self.b.shape
        if self.b.shapes[source] != shape:
            if not project:
                return
            if shape[0] >= self.b.shapes[source][0] and self.chance(0.12):
                source = self.add(ops.Shortcut(shape[0], stride), source)
            else:
                if stride > 1 and self.chance(0.3):
                    source, stride = self.pool(stride, source, 2), 1
                source = self.conv(shape[0], 1, stride, act=False, source=source)
        self.add(ops.Add(), *self.pick(((branch, source), (source, branch))))

    def shortcut(self) -> None:
        """Sums and norms in unusual places, so that no rule is learned from a coincidence."""
        if self.exported and self.chance(0.03):
            self.add(idioms.arithmetic(self.b.shape, self.pick(("Mul", "Add")), self.chance(0.5)))
        if self.exported and self.chance(0.025):
            window = self.pick((1, 3, 3, 5, 9, 15)), self.pick((1, 1, 1, 2, 4))
            self.add(idioms.along_time(self.b.shape, *window, self.chance(0.35), self.chance(0.5)))
        if self.exported and self.channels < 1000 and self.chance(0.01):
            self.add(idioms.select(self.b.shape))
        if self.chance(0.015):
            self.pool(1, kernel=self.pick((5, 5, 9, 13)))
        alike = [at for at, x in enumerate(self.b.shapes[:-1]) if x == self.b.shape]
        if alike and self.chance(0.12):
            self.join(self.pick(alike[-6:]), 1)
            if self.chance(0.5):
                self.activate()

    def stem(self, out: int) -> None:
        if self.exported and self.chance(0.08):
            kind = self.pick(("Sub", "Div", "Mul", "Add"))
            self.add(idioms.arithmetic(self.b.shape, kind, self.chance(0.5)))
        if self.chance(0.1):
            patch = self.pick({2: 1, 4: 4, 8: 1, 14: 0.5, 16: 2})
            self.add(ops.Conv(out * max(patch // 4, 1), (patch, patch), (patch, patch)))
        else:
            self.conv(
                out, self.pick({3: 12, 7: 5, 5: 1, 11: 0.3}), self.pick({2: 10, 1: 1, 4: 0.5})
            )
        for _ in range(self.pick({0: 7, 1: 2, 2: 1})):
            self.conv(self.round(out * self.pick((1, 1, 2))), 3)
        if self.chance(0.45):
            self.pool(2, kernel=self.pick((2, 3, 3)))

    def plain(self, out: int, stride: int) -> None:
        if stride > 1 and self.chance(0.5):
            self.pool(stride, kernel=self.pick((2, 3)))
            stride = 1
        kernel, act = self.pick({3: 12, 5: 1, 1: 2, 7: 0.3, 2: 0.3}), self.chance(0.75)
        source = self.b.last
        self.conv(out, kernel, stride, act=act)
        if not act:  # parallel branches that are summed, or a norm of another kind
            if self.exported and self.chance(0.3):
                self.add(idioms.norm(self.b.shape, self.pick(("instance", "batch"))))
            else:
                self.join(source, stride)
                if self.exported and self.b.shapes[source] == self.b.shape:
                    summed = self.b.last
                    self.add(
                        ops.Add(), summed, self.add(idioms.norm(self.b.shape, "batch"), source)
                    )
            self.activate()

    def residual(self, out: int, stride: int) -> None:
        source, late = self.b.last, self.chance(0.8)
        if self.exported and self.chance(0.05 if late else 0.4):
            self.add(idioms.norm(self.b.shape, "batch"))
            self.activate()
        self.conv(self.round(out * self.pick({1: 5, 0.5: 1})), self.pick({3: 5, 1: 1}), stride)
        self.conv(out, 3, act=not late and self.chance(0.7))
        self.excite(0.15)
        self.join(source, stride)
        if late:
            self.activate()

    def bottleneck(self, out: int, stride: int) -> None:
        source, middle, groups = self.b.last, self.round(out * self.pick((0.5, 1, 1, 1))), 1
        out = self.round(out * self.pick({1: 3, 2: 1, 4: 2})) if stride > 1 else self.channels
        if self.chance(0.5):
            each = self.pick({4: 2, 8: 5, 16: 5, 24: 2, 32: 3, 2: 0.5, 48: 1, 56: 0.5, 64: 1})
            groups = max(round(middle / each), 1)
            middle = groups * each
        self.conv(middle)
        self.conv(middle, self.pick({3: 15, 5: 1}), stride, groups)
        self.excite(0.2)
        self.conv(out, act=False)
        self.excite(0.08)
        self.join(source, stride)
        self.activate()

    def inverted(self, out: int, stride: int) -> None:
        source, out = self.b.last, self.round(out * 0.6)
        middle = self.round(self.channels * self.pick({1: 1, 2: 1, 2.5: 1, 3: 3, 4: 3, 6: 4}))
        if self.chance(0.12):
            self.conv(middle, 3, stride)
        else:
            groups = 2 if self.channels % 2 == middle % 2 == 0 and self.chance(0.06) else 1
            if self.chance(0.08):
                self.conv(self.channels, self.pick((3, 5)), groups=self.channels, act=False)
            if middle != self.channels or self.chance(0.5):
                self.conv(middle, groups=groups)
            if groups > 1:
                self.add(ops.Shuffle(groups))
            self.conv(middle, self.pick({3: 10, 5: 7, 7: 3, 9: 0.3}), stride, middle)
            self.excite(0.4)
        self.conv(out, act=False)
        self.join(source, stride, project=False)

    def separable(self, out: int, stride: int) -> None:
        self.conv(self.channels, self.pick((3, 3, 5)), stride, self.channels, self.chance(0.7))
        self.conv(out)

    def dense(self, out: int, stride: int) -> None:
        def start() -> None:
            if self.exported:
                self.add(idioms.norm(self.b.shape, "batch"))
            self.add(ops.Activation("relu"))

        if stride > 1:
            start()
            self.conv(out, act=False)
            self.pool(stride, kernel=2)
        parts, growth = [self.b.last], self.pick({32: 6, 48: 1, 16: 1, 24: 1, 12: 1})
        anew = self.chance(0.7)
        for _ in range(self.pick((2, 3, 4, 6, 9))):
            self.add(ops.Concat(), *parts)
            parts = parts if anew else [self.b.last]
            start()
            self.conv(4 * growth)
            parts.append(self.conv(growth, 3, act=False))
        self.add(ops.Concat(), *parts)

    def branches(self, out: int, stride: int) -> None:
        if stride > 1 and self.chance(0.6):
            self.pool(stride)
            stride = 1
        if self.chance(0.4):
            self.conv(self.round(out / self.pick((2, 4, 8))))
        source, parts, count = self.b.last, [], self.pick((2, 2, 3, 4, 4))
        windows = ([1], [3], [1, 3], [1, 3], [1, 5], [1, 3, 3], [1, (1, 7), (7, 1)], [(1, 3)],
                   [1, (3, 1)], [0, 1])  # fmt: skip
        for _ in range(count):
            last, steps = source, self.pick(windows)
            for at, window in enumerate(steps, 1):
                step = stride if at == len(steps) else 1
                width = self.round(2 * out / count * _between(self.rng, 0.4, 1.4))
                last = self.conv(width, window, step, source=last) if window else self.pool(1, last)
            parts.append(last)
        self.add(ops.Concat(), *parts)

    def shuffled(self, out: int, stride: int) -> None:
        source, half = self.b.last, self.round(out / 2, self.pick((2, self.multiple)))
        if stride > 1 or self.channels % 2:
            self.conv(self.channels, 3, stride, self.channels, act=False)
            kept = self.conv(half)
        elif self.exported and self.chance(0.3):
            self.add(idioms.swap_halves(self.b.shape, self.pick(((1, 1), (3, 3)))))
            return
        else:
            half = self.channels // 2
            kept = self.add(ops.Take(0, half))
            source = self.add(ops.Take(half, 2 * half), source)
        self.conv(half, source=source)
        self.conv(half, 3, stride, half, act=False)
        self.add(ops.Concat(), kept, self.conv(half))
        self.add(ops.Shuffle(2))

    def ghost(self, out: int, stride: int) -> None:
        def module(width: float, act: bool) -> None:
            half = self.round(width / 2, self.pick((2, 4)))
            first = self.conv(half, act=act)
            self.add(ops.Concat(), first, self.conv(half, 3, groups=half, act=act))
            if self.chance(0.7):
                self.add(ops.Take(0, 2 * half - self.chance(0.1)))

        source = self.b.last
        module(self.channels * self.pick((1, 2.5, 3, 6)), True)
        if stride > 1:
            self.conv(self.channels, self.pick((3, 5)), stride, self.channels, act=False)
        self.excite(0.3)
        module(out * 0.6 if stride > 1 else self.b.shapes[source][0], False)
        self.join(source, stride)

    def chained(self, out: int, stride: int) -> None:
        """Convolutions in a row whose results are all kept, each fed a slice or the one before."""
        count, each = self.pick((2, 3, 4)), self.round(out / 2, self.pick((2, self.multiple)))
        sliced, source = self.chance(0.5), self.b.last
        whole = self.conv(each * count if sliced else each, self.pick((1, 1, 3)), stride)
        parts = [self.add(ops.Take(0, each)) if sliced else whole]
        for at in range(1, count):
            if sliced:
                piece = self.add(ops.Take(at * each, (at + 1) * each), whole)
                if at > 1:
                    self.add(ops.Add(), parts[-1], piece)
            parts.append(self.conv(each, 3))
        self.add(ops.Concat(), *parts)
        self.conv(out, act=not sliced)
        if sliced:
            self.join(source, stride)
            self.activate()

    def large_kernel(self, out: int, stride: int) -> None:
        if stride > 1:
            self.add(idioms.norm(self.b.shape, "layer"))
            self.conv(out, 2, 2, act=False)
        source, hidden = self.b.last, self.channels * self.pick((2, 4, 4, 4))
        self.conv(self.channels, self.pick({7: 8, 3: 1, 9: 0.5, 13: 0.3}), 1, self.channels, False)
        if self.chance(0.5):
            self.add(idioms.channel_mlp(self.b.shape, hidden, self.chance(0.5), self.new))
        else:
            self.add(idioms.norm(self.b.shape, "layer"))
            self.conv(hidden, act=False)
            self.add(idioms.activation(self.b.shape, "gelu", self.new))
            self.conv(self.b.shapes[source][0], act=False)
        if self.chance(0.7):
            self.add(idioms.arithmetic(self.b.shape, "Mul", per_channel=True))
        self.join(source, 1)

    def attention(self, out: int, stride: int) -> None:
        if self.b.shape[1] * self.b.shape[2] > 1000 * stride**2:
            return self.separable(out, stride)
        size = self.pick((32, 64, 64))
        width = self.round(out * self.pick((1, 2)), size)
        self.conv(width, stride, stride, act=False)
        hidden, layers = width * self.pick((2, 4, 4)), self.pick((1, 2))
        form = layers, width // size, hidden, self.chance(0.5), self.chance(0.6), self.new
        self.add(idioms.transformer(self.b.shape, *form))
        return None

    def classifier(self) -> None:
        if self.chance(0.5):
            self.conv(self.round(min(self.channels * _between(self.rng, 2, 7), 2048)))
        if self.exported and self.chance(0.08):
            self.add(idioms.flatten(self.b.shape, self.new))
        else:
            if self.chance(0.2):
                self.add(ops.MeanPool(window := (self.b.shape[1], self.b.shape[2]), window))
            else:
                self.mean()
            if self.exported and self.chance(0.15):
                self.add(idioms.norm(self.b.shape, "layer"))
            if self.exported and self.channels < 1000 and self.chance(0.1):
                self.add(idioms.select(self.b.shape))
            if self.chance(0.3):
                self.conv(self.round(_between(self.rng, 500, 2048)))
            self.add(idioms.flatten(self.b.shape, self.new) if self.exported else ops.Flatten())
        while self.chance(0.15):
            self.add(ops.Linear(self.round(_between(self.rng, 256, 4096))))
            self.add(ops.Activation(self.pick({"relu": 3, "hswish": 1, "tanh": 1})))
        self.add(ops.Linear(self.pick({1000: 6, 100: 1, 10: 1})))
        if self.chance(0.25):
            self.add(ops.Activation("softmax"))

    def decoder(self) -> None:
        self.dilation = 1
        for _ in range(self.pick((1, 2, 3))):
            out = self.round(min(self.channels, 512) / 2)
            if self.exported and self.chance(0.4):
                kind = self.pick({"ConvTranspose": 3, "DepthToSpace": 1})
                self.add(idioms.enlarge(self.b.shape, out, kind, self.pick((2, 4))))
            else:
                self.conv(out)
                self.add(ops.Upsample((2, 2), self.chance(0.5)))
            size = self.b.shape[1:]
            earlier = [at for at, x in enumerate(self.b.shapes[:-1]) if x[1:] == size]
            if earlier and self.chance(0.7):
                self.add(ops.Concat(), self.b.last, earlier[-1])
            self.conv(out, 3)
        self.conv(self.pick((1, 2, 3, 21)), act=False)
        self.add(ops.Upsample(self.pick(((2, 2), (4, 4), (8, 8))), self.chance(0.7)))
