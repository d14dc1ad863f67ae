"""Weights that all the archs of a space share.

Each tensor is as large as any arch needs it. An arch uses its first channels, and the middle of its
kernel.
"""

import hashlib
from collections.abc import Iterator, Mapping
from math import prod, sqrt

import torch
from torch import Tensor, nn

from latency_tables.errors import InputError
from latency_tables.lowering.to_torch import TorchNetwork, to_torch
from latency_tables.network import ops
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.network.ops import Shape
from latency_tables.spaces.layout import EMPTY, lay_out
from latency_tables.spaces.space import Arch, Space

# These bound the share of a polynomial's output that starts out quadratic: in one activation, and
# summed over the net, because outliers compound with depth.
_MAX_CURVATURE, _MAX_TOTAL_CURVATURE = 0.25, 2.0
_STATISTICS = ("running_mean", "running_var")
_CLASSIFIER, _CLASSIFIER_TENSORS = "classifier.", 2
# Once-for-All passes a kernel through a learned map as it shrinks. These tensors hold the maps.
_KERNEL_MAP = "_matrix"


class Supernet:
    """Holds `tensors`, which are named `<slot>.<node>.<part>`, with random initial values.

    If it is for `only` one arch, it holds just the tensors of that net.
    """

    def __init__(self, space: Space, only: Arch | None = None) -> None:
        self.space, self.only = space, only
        blocks = list(only.by_slot().items()) if only else _all_blocks(space)
        shapes: dict[str, Shape] = {}
        gains: dict[str, float] = {}
        for slot, recipe in blocks:
            for name, shape in _tensor_shapes(slot, recipe):
                shapes[name] = tuple(map(max, shape, shapes.get(name, shape)))
            gains.update(_polynomial_gains(slot, recipe))
        self.tensors = {name: _initial_value(name, shape) for name, shape in shapes.items()}
        for name, gain in gains.items():
            curvature = min(_MAX_CURVATURE, _MAX_TOTAL_CURVATURE / len(gains))
            self.tensors[name].fill_(max(1, gain * curvature))
        self.is_polynomial = bool(gains)
        self._skeletons: dict[Arch, TorchNetwork] = {}

    def to(self, device: torch.device) -> "Supernet":
        """Moves the tensors to a device, makes the weights trainable, and returns itself."""
        for name, tensor in self.tensors.items():
            is_weight = not name.endswith(_STATISTICS)
            self.tensors[name] = tensor.detach().to(device).requires_grad_(is_weight)
        return self

    def weights(self, arch: Arch) -> dict[str, Tensor]:
        """Returns views of the shared tensors, under the names that the lowerings use."""
        return {
            f"{number}{name.removeprefix(slot)}": self._part(name, shape)
            for number, (slot, recipe) in enumerate(arch.by_slot().items())
            for name, shape in _tensor_shapes(slot, recipe)
        }

    def __call__(self, arch: Arch, inputs: Tensor) -> Tensor:
        """Runs an arch in training mode, so that gradients reach the shared tensors."""
        if arch not in self._skeletons:
            # A skeleton is a module without weights. Only the latest one is kept.
            with torch.device("meta"):
                self._skeletons = {arch: to_torch(arch.network())}
        skeleton = self._skeletons[arch]
        outputs: Tensor = torch.func.functional_call(skeleton, self.weights(arch), inputs)
        return outputs

    def subnet(self, arch: Arch) -> TorchNetwork:
        """Returns an arch as a module in evaluation mode, with its own copy of the weights."""
        weights = self.weights(arch)
        model = to_torch(arch.network()).to(next(iter(weights.values())).device)
        model.load_state_dict(weights, strict=False)
        return model.eval()

    def inherit(self, other: "Supernet") -> None:
        """Copies another's weights, all but those of a classifier with too few classes."""
        inherited = 0
        for name, tensor in self.tensors.items():
            theirs = other.tensors.get(name)
            if theirs is None or (name.startswith(_CLASSIFIER) and len(theirs) < len(tensor)):
                continue
            if any(size > most for size, most in zip(tensor.shape, theirs.shape, strict=True)):
                raise InputError(
                    f"the checkpoint's {name} is too small: it is of {other.space.name}"
                )
            self.tensors[name] = other._part(name, tensor.shape).detach().clone()
            inherited += 1
        if inherited < len(self.tensors) - _CLASSIFIER_TENSORS:
            raise InputError(
                f"the checkpoint lacks layers: it is of {other.only or other.space.name}"
            )
        if not self.only:
            self.tensors |= {
                name: tensor for name, tensor in other.tensors.items() if name.endswith(_KERNEL_MAP)
            }

    def sha256(self) -> str:
        """Returns a hash of the tensors' values."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def _part(self, name: str, shape: Shape) -> Tensor:
        """Returns the part of a shared tensor that a block of this shape uses."""
        tensor = self.tensors[name]
        if tensor.shape == shape:
            return tensor
        tensor = tensor[tuple(slice(size) for size in shape[:2])]
        is_convolution = len(shape) == 4
        while is_convolution and tensor.shape[-1] > shape[-1]:
            side = tensor.shape[-1]
            tensor = tensor[..., 1:-1, 1:-1]
            map_name = f"{name.removesuffix('weight')}{side}to{side - 2}{_KERNEL_MAP}"
            if map_name in self.tensors:
                mapped = nn.functional.linear(tensor.flatten(2), self.tensors[map_name])
                tensor = mapped.view(tensor.shape)
        return tensor


def from_ofa(space: Space, state: Mapping[str, Tensor]) -> Supernet:
    """Converts the `state_dict` of one of Once-for-All's supernets.

    Its names differ from ours, but it lists the tensors in the same order.
    """
    supernet = Supernet(space)
    blocks = space.largest().by_slot().items()
    ours = [name for slot, recipe in blocks for name, _ in _tensor_shapes(slot, recipe)]
    theirs = [name for name in state if not name.endswith((_KERNEL_MAP, "num_batches_tracked"))]
    if len(ours) != len(theirs):
        raise InputError(
            f"it has {len(theirs)} tensors, and a supernet of {space.name} has {len(ours)}"
        )
    for name, their_name in zip(ours, theirs, strict=True):
        # A classifier may be for another number of classes.
        compared = slice(1 if name.startswith(_CLASSIFIER) else 0, None)
        if state[their_name].shape[compared] != supernet.tensors[name].shape[compared]:
            raise InputError(f"its {their_name} does not fit {space.name}; is it of another width?")
        supernet.tensors[name] = state[their_name].float()
    for their_name in (name for name in state if name.endswith(_KERNEL_MAP)):
        owner, _, map_name = their_name.rpartition(".")
        weight = ours[theirs.index(f"{owner}.conv.weight")]
        supernet.tensors[f"{weight.removesuffix('weight')}{map_name}"] = state[their_name].float()
    return supernet


def _all_blocks(space: Space) -> list[tuple[str, Recipe]]:
    """Returns every block that can fill each slot, with the slot's name."""
    layout = lay_out(space.at(space.resolutions[-1:]))
    return [
        (slot.name, layout.recipes[row])
        for slot in layout.slots
        for row in sorted(set(slot.rows.ravel().tolist()) - {EMPTY})
    ]


def _tensor_shapes(slot: str, recipe: Recipe) -> Iterator[tuple[str, Shape]]:
    """Yields the name and the shape of each weight and statistic of a block."""
    for node, input_shape, _ in make_block(recipe).walk():
        shapes = node.op.weights(input_shape)
        if isinstance(node.op, ops.BatchNorm):
            shapes = shapes | dict.fromkeys(_STATISTICS, input_shape[:1])
        for part, shape in shapes.items():
            yield f"{slot}.{node.name}.{part}", shape


def _polynomial_gains(slot: str, recipe: Recipe) -> Iterator[tuple[str, float]]:
    """Yields each batch norm's weight that feeds a polynomial, and the input at which it bends.

    0.01x² + 0.5x is all but a line near 1, so its inputs must start wide to feel the curve. That is
    safe only where a convolution and its batch norm follow, since they undo the scale.
    """
    nodes = make_block(recipe).nodes
    for norm, activation, conv in zip(nodes, nodes[1:], nodes[2:], strict=False):
        is_enclosed = isinstance(norm.op, ops.BatchNorm) and isinstance(conv.op, ops.Conv)
        if is_enclosed and isinstance(activation.op, ops.Polynomial) and activation.op.a:
            yield f"{slot}.{norm.name}.weight", abs(activation.op.b / activation.op.a)


def _initial_value(name: str, shape: Shape) -> Tensor:
    if len(shape) > 1:
        return torch.randn(shape) / sqrt(prod(shape[1:]))
    return torch.ones(shape) if name.endswith(("weight", "running_var")) else torch.zeros(shape)
