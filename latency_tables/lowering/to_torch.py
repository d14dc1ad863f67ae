"""A network as a torch module: trainable as it stands, or with BN folded away for timing."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from latency_tables.lowering.layers import INPUT, Layer, Weights, folded, unrolled
from latency_tables.network import ops
from latency_tables.network.graph import Network

_ACTIVATIONS: dict[str, Callable[[bool], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "hswish": nn.Hardswish,
    "hsigmoid": nn.Hardsigmoid,
    "sigmoid": lambda _: nn.Sigmoid(),
    "silu": nn.SiLU,
    "gelu": lambda _: nn.GELU(),
    "softmax": lambda _: nn.Softmax(1),
    "tanh": lambda _: nn.Tanh(),
}


def to_torch(network: Network) -> "TorchNetwork":
    """Freshly initialised, with BN. Its `weights()` fit every other lowering."""
    return TorchNetwork(unrolled(network))


def to_torch_folded(network: Network, weights: Weights | None = None) -> "TorchNetwork":
    return TorchNetwork(folded(network, weights)).eval()


class TorchNetwork(nn.Module):
    """Its `state_dict` has the names of `Weights`."""

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        last_use = {name: layer.name for layer in layers for name in layer.inputs}
        self._steps: list[tuple[str, nn.Module, tuple[str, ...], set[str]]] = []
        for layer in layers:
            number, name = layer.name.split(".")
            if number not in self._modules:
                self.add_module(number, nn.Module())
            spent = {tensor for tensor in layer.inputs if last_use[tensor] == layer.name}
            # Only a convolution's output is overwritten: autograd may need the others.
            after_weights = bool(self._steps) and isinstance(self._steps[-1][1], nn.Conv2d)
            module = _module(layer, in_place=after_weights and spent == {self._steps[-1][0]})
            self.get_submodule(number).add_module(name, module)
            self._steps.append((layer.name, module, layer.inputs, spent))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tensors = {INPUT: x}
        for name, module, inputs, spent in self._steps:
            tensors[name] = x = module(*[tensors[tensor] for tensor in inputs])
            for tensor in spent:
                del tensors[tensor]
        return x

    def weights(self) -> Weights:
        state = self.state_dict().items()
        return {k: np.asarray(v.detach().cpu().float()) for k, v in state if v.is_floating_point()}


class _Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


class _Polynomial(nn.Module):
    def __init__(self, op: ops.Polynomial) -> None:
        super().__init__()
        self._op = op

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a, b, c = self._op.a, self._op.b, self._op.c
        # An outlier is squared again in every layer, and would spoil its whole batch's statistics.
        # The limit is far out, or the net would learn to lean on it.
        if self.training and a and b:
            x = functional.hardtanh(x, -4 * abs(b / a), 4 * abs(b / a))
        return x * (a * x + b) + c if c else x * (a * x + b)


def _module(layer: Layer, in_place: bool) -> nn.Module:
    match layer.op:
        case ops.Conv() | ops.Linear():
            return _weighted(layer)
        case ops.BatchNorm(eps):
            return nn.BatchNorm2d(layer.x[0], eps)
        case ops.Activation(kind):
            return _ACTIVATIONS[kind](in_place)
        case ops.Polynomial() as op:
            return _Polynomial(op)
        case ops.Shortcut(_, stride) as op:
            edges = (0, 0, 0, 0, *op.margins(layer.x))
            return _Function(lambda x: functional.pad(x[:, :, ::stride, ::stride], edges))
        case ops.Add():
            return _Function(torch.add)
        case ops.Scale():
            return _Function(torch.mul)
        case ops.Concat():
            return _Function(lambda *parts: torch.cat(parts, 1))
        case ops.Take(start, stop):
            return _Function(lambda x: x[:, start:stop])
        case ops.Upsample(factor, smooth):
            return nn.Upsample(scale_factor=factor, mode="bilinear" if smooth else "nearest")
        case ops.GlobalMean():
            return nn.AdaptiveAvgPool2d(1)
        case ops.Pool(kernel, stride, (top, left, bottom, right)) as op:
            # Extra padding at the far edges is what torch calls ceil mode.
            window, ceil = (kernel, stride, (top, left)), (bottom, right) != (top, left)
            pool: nn.Module = (
                nn.MaxPool2d(*window, ceil_mode=ceil)
                if isinstance(op, ops.MaxPool)
                else nn.AvgPool2d(*window, ceil_mode=ceil, count_include_pad=False)
            )
            if not ceil or pool(torch.empty(1, 1, *layer.x[1:])).shape[2:] == layer.y[1:]:
                return pool
        case ops.Flatten():
            return nn.Flatten()
        case ops.Shuffle(groups):
            return nn.ChannelShuffle(groups)
    raise layer.refusal("torch")


class _UnevenConv(nn.Conv2d):
    edges: tuple[int, int, int, int]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(functional.pad(x, self.edges))


def _weighted(layer: Layer) -> nn.Module:
    op, device = layer.op, "meta" if layer.weight else None  # skips an initialisation we replace
    module: nn.Conv2d | nn.Linear
    if isinstance(op, ops.Conv):
        top, left, bottom, right = op.padding
        even = (top, left) == (bottom, right)
        module = (nn.Conv2d if even else _UnevenConv)(
            layer.x[0], op.channels, op.kernel, op.stride, (top, left) if even else 0,
            op.dilation, op.groups, bias=op.bias, device=device,
        )  # fmt: skip
        if isinstance(module, _UnevenConv):
            module.edges = (left, right, top, bottom)
    else:
        module = nn.Linear(layer.x[0], layer.y[0], device=device)
    if layer.weight and layer.bias:
        # torch.tensor copies into torch's own aligned memory, as a loaded checkpoint would be.
        module.weight = nn.Parameter(torch.tensor(layer.weight.values()), requires_grad=False)
        module.bias = nn.Parameter(torch.tensor(layer.bias.values()), requires_grad=False)
    return module
