"""What a model file computes, in one form for both formats and without its weights."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from latency_tables.errors import InputError, excerpt, listing

MAX_NODES = 100_000
MAX_INPUT_ELEMENTS = 2**30

Dims = tuple[int, ...]
Shapes = Mapping[str, Sequence[int]]  # by input name; "" is for every input with an open dimension
Declared = Mapping[str, Sequence[int | str] | None]  # an open dimension is its name, or "?"


class Tensor(NamedTuple):
    shape: Dims | None  # None where it depends on the data
    dtype: str
    constant: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape or ())


class ModelNode(NamedTuple):
    name: str
    kind: str  # as the format names it
    inputs: Dims  # indices of tensors
    outputs: Dims
    # Whatever changes its cost, tensors aside. A window has kernel, stride, dilation and groups.
    settings: dict[str, Any]


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """Nodes are in running order. Those that a runtime works out once, at loading, are left out."""

    format: str
    nodes: list[ModelNode]
    tensors: list[Tensor]
    inputs: dict[str, int]
    outputs: list[int]

    @cached_property
    def producer(self) -> dict[int, int]:
        return {tensor: at for at, node in enumerate(self.nodes) for tensor in node.outputs}

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        readers = defaultdict(list)
        for at, node in enumerate(self.nodes):
            for tensor in dict.fromkeys(node.inputs):
                readers[tensor].append(at)
        return {tensor: readers[tensor] for tensor in range(len(self.tensors))}

    @property
    def input_shapes(self) -> dict[str, list[int]]:
        return {name: list(self.tensors[at].shape or ()) for name, at in self.inputs.items()}

    def variables(self, node: ModelNode) -> list[int]:
        """Its inputs that are not weights."""
        return [tensor for tensor in node.inputs if not self.tensors[tensor].constant]

    def plain(self) -> list[Any]:
        return [self.format, self.nodes, self.tensors, self.inputs, self.outputs]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "ModelGraph":
        """From `plain` after a trip through JSON."""
        model_format, nodes, tensors, inputs, outputs = plain
        nodes = [ModelNode(name, kind, tuple(x), tuple(y), how) for name, kind, x, y, how in nodes]
        tensors = [Tensor(None if dims is None else tuple(dims), *rest) for dims, *rest in tensors]
        return cls(model_format, nodes, tensors, inputs, outputs)


def read_shapes(texts: Iterable[str]) -> dict[str, list[int]]:
    """From `1x3x224x224` or `name=1,3,224,224`."""
    shapes = {}
    for text in texts:
        name, sizes = re.fullmatch(r"(?:(.*)[=:])?(.*)", text, re.DOTALL).groups("")  # type: ignore[union-attr]
        parts = re.split(r"\s*[x×,]\s*|\s+", sizes.strip(" []()").lower())
        if len(parts) > 16 or not all(re.fullmatch(r"[1-9]\d{0,8}", part) for part in parts):
            raise InputError(f"{excerpt(text)} is no shape; write 1x3x224x224, or NAME=1x128")
        if name in shapes:
            raise InputError("with several shapes, name the input of each, as in ids=1x128")
        shapes[name] = list(map(int, parts))
    return shapes


def is_open(dims: Sequence[int | str] | None) -> bool:
    return dims is None or str in map(type, dims)


def settle_shapes(declared: Declared, given: Shapes, batch: int = 1) -> dict[str, Dims]:
    """Each input's shape."""
    shapes = {name: tuple(dims) for name, dims in given.items()}
    unsettled = [n for n, dims in declared.items() if is_open(dims)]
    if "" in shapes:
        bare, takers = shapes.pop(""), unsettled or list(declared)
        shapes = dict.fromkeys(takers, bare) | shapes
    for name in shapes.keys() - declared.keys():
        raise InputError(f"the model has no input {excerpt(name)}; it has {listing(declared)}")

    named: dict[int | str, int] = {}
    for name, dims in shapes.items():
        pairs = list(zip(wanted := declared[name] or dims, dims, strict=False))
        if len(wanted) != len(dims) or any(
            size != (named.setdefault(dim, size) if isinstance(dim, str) else dim)
            for dim, size in pairs
            if dim != "?"
        ):
            raise InputError(f"input {name} is {spell(wanted)}, so it cannot be {spell(dims)}")
    for name, open_dims in declared.items():
        if name not in shapes:
            # An open first dimension is the batch, and a name means the same size everywhere.
            sizes = [named.get(dim, dim) for dim in open_dims or ()]
            if len(sizes) > 1 and isinstance(sizes[0], str):
                sizes[0] = batch
            if open_dims is None or str in map(type, sizes):
                raise InputError(
                    f"input {name} is {spell(open_dims)}; give its size with --shape or `shapes`, "
                    f"as in {name}="
                    + spell([size if isinstance(size, int) else 128 for size in sizes or "?"])
                )
            shapes[name] = tuple(map(int, sizes))
    if (elements := sum(map(prod, shapes.values()))) > MAX_INPUT_ELEMENTS:
        raise InputError(f"its inputs hold {elements:,} elements, over {MAX_INPUT_ELEMENTS:,}")
    return {name: shapes[name] for name in declared}


def spell(dims: Sequence[int | str] | None) -> str:
    return "of an unknown shape" if dims is None else "x".join(map(str, dims)) or "a scalar"
