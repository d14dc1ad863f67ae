"""Weights that a space's archs share: each takes the first channels and a kernel's middle."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod, sqrt

import torch
from torch import Tensor, nn

from latency_tables.errors import InputError
from latency_tables.lowering.to_torch import TorchNetwork, to_torch
from latency_tables.network import ops
from latency_tables.network.blocks import make_block
from latency_tables.network.graph import Block
from latency_tables.network.ops import Shape
from latency_tables.spaces.layout import EMPTY, lay_out
from latency_tables.spaces.space import Arch, Space

# How much of a polynomial's output starts out quadratic. Outliers compound with depth.
_CURVATURE, _CURVATURE_IN_ALL = 0.25, 2.0
_STATISTICS = ("running_mean", "running_var")


def _tensors(block: Block) -> Iterator[tuple[str, Shape]]:
    for node, x, _ in block.walk():
        statistics = dict.fromkeys(_STATISTICS, x[:1]) if isinstance(node.op, ops.BatchNorm) else {}
        for part, shape in (node.op.weights(x) | statistics).items():
            yield f"{node.name}.{part}", shape


def _polynomial_gains(block: Block) -> Iterator[tuple[str, float]]:
    """0.01x² + 0.5x is all but a line near 1, so its inputs start wide enough to feel the curve.

    Only where a convolution and its batch norm follow, since they undo the scale.
    """
    for norm, act, conv in zip(block.nodes, block.nodes[1:], block.nodes[2:], strict=False):
        follows = isinstance(norm.op, ops.BatchNorm) and isinstance(conv.op, ops.Conv)
        if follows and isinstance(act.op, ops.Polynomial) and act.op.a:
            yield f"{norm.name}.weight", abs(act.op.b / act.op.a)


class Supernet:
    """`tensors` are named `<slot>.<node>.<part>`. Given one arch, it holds only that net's."""

    def __init__(self, space: Space, only: Arch | None = None) -> None:
        self.space, self.only = space, only
        if only:
            placed = list(only.by_slot().items())
        else:
            layout = lay_out(space.at(space.resolutions[-1:]))
            rows = ((slot.name, set(slot.rows.ravel().tolist()) - {EMPTY}) for slot in layout.slots)
            placed = [
                pair
                for name, found in rows
                for pair in product([name], (layout.recipes[r] for r in sorted(found)))
            ]
        shapes: dict[str, Shape] = {}
        for slot, recipe in placed:
            for name, shape in _tensors(make_block(recipe)):
                shapes[f"{slot}.{name}"] = tuple(
                    map(max, shape, shapes.get(f"{slot}.{name}", shape))
                )
        self.tensors = {name: _initial(name, shape) for name, shape in shapes.items()}
        gains = {
            f"{slot}.{name}": gain
            for slot, recipe in placed
            for name, gain in _polynomial_gains(make_block(recipe))
        }
        for name, gain in gains.items():
            self.tensors[name].fill_(max(1, gain * min(_CURVATURE, _CURVATURE_IN_ALL / len(gains))))
        self.is_polynomial = bool(gains)
        self._skeleton: tuple[Arch, TorchNetwork] | None = None

    def to(self, device: torch.device) -> "Supernet":
        for name, tensor in self.tensors.items():
            self.tensors[name] = (
                tensor.detach().to(device).requires_grad_(not name.endswith(_STATISTICS))
            )
        return self

    def weights(self, arch: Arch) -> dict[str, Tensor]:
        """Views of the shared tensors, under the names that the lowerings use."""
        return {
            f"{number}.{name}": self._part(f"{slot}.{name}", shape)
            for number, (slot, recipe) in enumerate(arch.by_slot().items())
            for name, shape in _tensors(make_block(recipe))
        }

    def __call__(self, arch: Arch, x: Tensor) -> Tensor:
        """In training mode."""
        if self._skeleton is None or self._skeleton[0] != arch:
            with torch.device("meta"):
                self._skeleton = arch, to_torch(arch.network())
        result: Tensor = torch.func.functional_call(self._skeleton[1], self.weights(arch), x)
        return result

    def subnet(self, arch: Arch) -> TorchNetwork:
        """With weights of its own."""
        weights = self.weights(arch)
        model = to_torch(arch.network()).to(next(iter(weights.values())).device)
        model.load_state_dict(weights, strict=False)
        return model.eval()

    def inherit(self, other: "Supernet") -> None:
        """Starts from another's weights. A classifier for fewer classes is not taken."""
        taken = 0
        for name, tensor in self.tensors.items():
            theirs = other.tensors.get(name)
            if theirs is None or (name.startswith("classifier.") and len(theirs) < len(tensor)):
                continue
            if any(mine > most for mine, most in zip(tensor.shape, theirs.shape, strict=True)):
                raise InputError(
                    f"the checkpoint's {name} is too small: it is of {other.space.name}"
                )
            self.tensors[name] = other._part(name, tensor.shape).detach().clone()
            taken += 1
        if taken < len(self.tensors) - 2:
            raise InputError(
                f"the checkpoint lacks layers: it is of {other.only or other.space.name}"
            )
        if not self.only:
            self.tensors |= {
                name: t for name, t in other.tensors.items() if name.endswith("_matrix")
            }

    def _part(self, name: str, shape: Shape) -> Tensor:
        tensor = self.tensors[name]
        if tensor.shape == shape:
            return tensor
        tensor = tensor[tuple(slice(size) for size in shape[:2])]
        while len(shape) == 4 and (side := tensor.shape[-1]) > shape[-1]:
            tensor = tensor[..., 1:-1, 1:-1]
            # OFA's checkpoints pass a kernel through a learned map as it shrinks.
            matrix = self.tensors.get(f"{name.removesuffix('weight')}{side}to{side - 2}_matrix")
            if matrix is not None:
                tensor = nn.functional.linear(tensor.flatten(2), matrix).view(tensor.shape)
        return tensor


def _initial(name: str, shape: Shape) -> Tensor:
    if len(shape) > 1:
        return torch.randn(shape) / sqrt(prod(shape[1:]))
    return torch.ones(shape) if name.endswith(("weight", "running_var")) else torch.zeros(shape)


def from_ofa(space: Space, state: Mapping[str, Tensor]) -> Supernet:
    """From the `state_dict` of one of Once-for-All's supernets, which lists tensors as we do."""
    supernet, largest = Supernet(space), space.largest().by_slot()
    ours = [
        f"{slot}.{name}"
        for slot, recipe in largest.items()
        for name, _ in _tensors(make_block(recipe))
    ]
    theirs = [name for name in state if not name.endswith(("_matrix", "num_batches_tracked"))]
    if len(ours) != len(theirs):
        raise InputError(
            f"it has {len(theirs)} tensors, and a supernet of {space.name} has {len(ours)}"
        )
    for name, their_name in zip(ours, theirs, strict=True):
        skip = int(name.startswith("classifier."))  # it may be for other classes
        if state[their_name].shape[skip:] != supernet.tensors[name].shape[skip:]:
            raise InputError(f"its {their_name} does not fit {space.name}; is it of another width?")
        supernet.tensors[name] = state[their_name].float()
    for their_name in (name for name in state if name.endswith("_matrix")):
        owner, _, matrix = their_name.rpartition(".")
        weight = ours[theirs.index(f"{owner}.conv.weight")]
        supernet.tensors[f"{weight.removesuffix('weight')}{matrix}"] = state[their_name].float()
    return supernet
