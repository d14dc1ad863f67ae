"""A block is a small graph of ops with known shapes; a network is a chain of blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError
from latency_tables.network.ops import Op, Shape, describe_op, read_op
from latency_tables.network.swaps import read_swaps, swapped

MAX_ELEMENTS = 2**29


class Node(NamedTuple):
    name: str
    op: Op
    inputs: tuple[int, ...]  # tensor 0 is the block's input; tensor i + 1 is node i's output


class Counts(NamedTuple):
    """Sizes at batch 1. `peak_activations` is the most elements that are alive at once."""

    params: int
    macs: int
    cnas_macs: int
    activations: int
    peak_activations: int


@dataclass(frozen=True, eq=False)
class Block:
    nodes: tuple[Node, ...]
    shapes: tuple[Shape, ...]  # one per tensor

    @property
    def input(self) -> Shape:
        return self.shapes[0]

    @property
    def output(self) -> Shape:
        return self.shapes[-1]

    def walk(self) -> Iterator[tuple[Node, Shape, Shape]]:
        """Each node with the shapes of its first input and of its output."""
        for node, output in zip(self.nodes, self.shapes[1:], strict=True):
            yield node, self.shapes[node.inputs[0]], output

    @cached_property
    def description(self) -> dict[str, Any]:
        nodes = [[node.name, describe_op(node.op), node.inputs] for node in self.nodes]
        return {"input": self.input, "nodes": nodes}

    @cached_property
    def key(self) -> str:
        """A hash of what the block computes. Node names play no part."""
        return digest([self.input, [node[1:] for node in self.description["nodes"]]])

    @cached_property
    def counts(self) -> Counts:
        params = macs = elementwise = activations = 0
        for node, x, y in self.walk():
            params += sum(map(prod, node.op.weights(x).values()))
            macs += node.op.macs(x)
            elementwise += node.op.elementwise_macs(x)
            activations += prod(y) * node.op.counts_as_activation
        return Counts(params, macs, macs + elementwise, activations, self._peak())

    def _peak(self) -> int:
        last_use = {tensor: at for at, node in enumerate(self.nodes) for tensor in node.inputs}
        sizes = [prod(shape) for shape in self.shapes]
        peak = 0
        for at, node in enumerate(self.nodes):
            alive = sum(sizes[t] for t in range(at + 1) if last_use.get(t, -1) >= at)
            overwrites = node.op.in_place and last_use[node.inputs[0]] == at
            peak = max(peak, alive + (0 if overwrites else sizes[at + 1]))
        return peak


class BlockBuilder:
    """Collects nodes, checking shapes as it goes."""

    def __init__(self, shape: Shape, swap: str = "") -> None:
        self._swaps = read_swaps(swap)
        self._nodes: list[Node] = []
        self.shapes = [shape]

    @property
    def last(self) -> int:
        return len(self._nodes)

    @property
    def shape(self) -> Shape:
        return self.shapes[-1]

    def add(self, name: str, op: Op, *inputs: int) -> int:
        """Appends a node, fed by the latest tensor unless told otherwise; returns its tensor."""
        inputs = inputs or (self.last,)
        op = swapped(op, self.shapes[inputs[0]], self._swaps)
        shape = op.output(*(self.shapes[tensor] for tensor in inputs))
        if not all(type(size) is int and size > 0 for size in shape) or prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"{name} would have shape {shape}; sizes are whole and positive, "
                f"and a tensor has at most {MAX_ELEMENTS:,} elements"
            )
        self.shapes.append(shape)
        self._nodes.append(Node(name, op, inputs))
        return self.last

    def block(self) -> Block:
        return Block(tuple(self._nodes), tuple(self.shapes))


@dataclass(frozen=True, eq=False)
class Network:
    blocks: tuple[Block, ...]

    @property
    def input(self) -> Shape:
        return self.blocks[0].input

    @property
    def output(self) -> Shape:
        return self.blocks[-1].output

    @cached_property
    def key(self) -> str:
        return digest([block.key for block in self.blocks])

    @property
    def counts(self) -> Counts:
        *sums, peaks = zip(*(block.counts for block in self.blocks), strict=True)
        return Counts._make([*map(sum, sums), max(peaks)])

    def describe(self) -> list[dict[str, Any]]:
        """Plain JSON with no weights and no code: what an agent is sent."""
        return [block.description for block in self.blocks]

    @classmethod
    def read(cls, description: list[dict[str, Any]]) -> "Network":
        blocks = []
        for block in description:
            builder = BlockBuilder(tuple(block["input"]))
            for name, op, inputs in block["nodes"]:
                builder.add(name, read_op(op), *inputs)
            blocks.append(builder.block())
        return cls(tuple(blocks))
