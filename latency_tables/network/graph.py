"""Blocks and networks. A block is a small graph of ops, and a network is a chain of blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError, excerpt
from latency_tables.network.limits import DEFAULT_LIMITS, NetworkLimits
from latency_tables.network.op_fields import is_shape
from latency_tables.network.ops import (
    Op,
    Shape,
    describe_op,
    read_op,
)
from latency_tables.network.swaps import read_swaps, swapped

MAX_ELEMENTS = 2**29

_NODE_NAME = re.compile(r"[^.\s\ud800-\udfff]{1,100}")  # Dots separate the parts of weights' names.


class Node(NamedTuple):
    """One use of an op in a block."""

    name: str
    op: Op
    inputs: tuple[int, ...]
    """The tensors that it reads. Tensor 0 is the block's input, and i + 1 is node i's output."""


class Counts(NamedTuple):
    """The size of a block or a network, at a batch of one."""

    params: int
    macs: int
    cnas_macs: int
    """The multiply-accumulates as CNAS counts them, with elementwise arithmetic included."""
    activations: int
    """The elements that all convolutions, matrix products and norms put out."""
    peak_activations: int
    """The most elements that are alive at once."""


@dataclass(frozen=True, eq=False)
class Block:
    """Nodes in running order, with one input and one output. Make one with a `BlockBuilder`."""

    nodes: tuple[Node, ...]
    shapes: tuple[Shape, ...]
    """The shape of each tensor, numbered as in `Node.inputs`."""

    @property
    def input(self) -> Shape:
        return self.shapes[0]

    @property
    def output(self) -> Shape:
        return self.shapes[-1]

    def walk(self) -> Iterator[tuple[Node, Shape, Shape]]:
        """Yields each node with the shapes of its first input and of its output."""
        for node, output in zip(self.nodes, self.shapes[1:], strict=True):
            yield node, self.shapes[node.inputs[0]], output

    @cached_property
    def description(self) -> dict[str, Any]:
        """The block as JSON: its input's shape, and each node as [name, op, inputs]."""
        nodes = [[node.name, describe_op(node.op), node.inputs] for node in self.nodes]
        return {"input": self.input, "nodes": nodes}

    @cached_property
    def key(self) -> str:
        """A hash of what the block computes. The names of nodes play no part."""
        nameless = [[op, inputs] for _, op, inputs in self.description["nodes"]]
        return digest([self.input, nameless])

    @cached_property
    def counts(self) -> Counts:
        params = macs = elementwise_macs = activations = 0
        for node, x, y in self.walk():
            params += sum(map(prod, node.op.weights(x).values()))
            macs += node.op.macs(x)
            elementwise_macs += node.op.elementwise_macs(x)
            if node.op.counts_as_activation:
                activations += prod(y)
        return Counts(params, macs, macs + elementwise_macs, activations, self._peak_activations())

    def _peak_activations(self) -> int:
        """Returns the most elements alive at once, if each tensor is freed after its last use."""
        last_use = {tensor: at for at, node in enumerate(self.nodes) for tensor in node.inputs}
        sizes = [prod(shape) for shape in self.shapes]
        alive, peak = sizes[0], 0
        for at, (node, x, _) in enumerate(self.walk()):
            overwrites = node.op.in_place and last_use[node.inputs[0]] == at
            output_size = 0 if overwrites else sizes[at + 1]
            peak = max(peak, alive + output_size + node.op.scratch_elements(x))
            alive -= sum(sizes[tensor] for tensor in set(node.inputs) if last_use[tensor] == at)
            if at + 1 in last_use:
                alive += sizes[at + 1]
        return peak


class BlockBuilder:
    """Collects a block's nodes, and checks their shapes as they are added.

    `swap` holds rules such as "relu=gelu", which replace ops as they are added.
    """

    def __init__(self, shape: Shape, swap: str = "") -> None:
        self._swaps = read_swaps(swap)
        self._nodes: list[Node] = []
        self.shapes = [shape]

    @property
    def last(self) -> int:
        """The number of the latest tensor."""
        return len(self._nodes)

    @property
    def shape(self) -> Shape:
        """The shape of the latest tensor."""
        return self.shapes[-1]

    def add(self, name: str, op: Op, *inputs: int) -> int:
        """Adds a node, and returns its output's number. By default it reads the latest tensor."""
        inputs = inputs or (self.last,)
        if op.input_count not in (None, len(inputs)):
            raise InputError(f"{name} has {len(inputs)} inputs, and its op takes {op.input_count}")
        x = self.shapes[inputs[0]]
        op = swapped(op, x, self._swaps)
        shape = op.output(*(self.shapes[tensor] for tensor in inputs))
        if not all(type(size) is int and size > 0 for size in shape) or prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"{name} would have shape {shape}; sizes are whole and positive, "
                f"and a tensor has at most {MAX_ELEMENTS:,} elements"
            )
        if op.scratch_elements(x) > MAX_ELEMENTS:
            raise InputError(
                f"{name} on shape {x} would need a tensor of over {MAX_ELEMENTS:,} elements"
            )
        self.shapes.append(shape)
        self._nodes.append(Node(name, op, inputs))
        return self.last

    def block(self) -> Block:
        """Returns the block of the nodes so far."""
        return Block(tuple(self._nodes), tuple(self.shapes))


@dataclass(frozen=True, eq=False)
class Network:
    """A chain of blocks, each of which reads the output of the one before."""

    blocks: tuple[Block, ...]

    @property
    def input(self) -> Shape:
        return self.blocks[0].input

    @property
    def output(self) -> Shape:
        return self.blocks[-1].output

    @cached_property
    def key(self) -> str:
        """A hash of what the network computes."""
        return digest([block.key for block in self.blocks])

    @property
    def counts(self) -> Counts:
        parts = [block.counts for block in self.blocks]
        return Counts(
            params=sum(part.params for part in parts),
            macs=sum(part.macs for part in parts),
            cnas_macs=sum(part.cnas_macs for part in parts),
            activations=sum(part.activations for part in parts),
            peak_activations=max(part.peak_activations for part in parts),
        )

    def describe(self) -> list[dict[str, Any]]:
        """Returns what an agent is sent: plain JSON, with no weights and no code."""
        return [block.description for block in self.blocks]

    @classmethod
    def read(
        cls, description: list[dict[str, Any]], limits: NetworkLimits = DEFAULT_LIMITS
    ) -> "Network":
        """Returns the network that `describe` described.

        The description may come from anyone. One that is malformed or over a limit raises an
        InputError. An exported block's weights count as its graph has them, whatever it declares.
        """
        if not isinstance(description, list | tuple) or not description:
            raise InputError("a network's description is a list of one or more blocks")
        try:
            limits.check_description(description)
            blocks = tuple(_read_block(block) for block in description)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(f"this is not a network's description: {excerpt(error)}") from None
        for before, after in pairwise(blocks):
            if before.output != after.input:
                raise InputError(f"a block gives {before.output}, and the next takes {after.input}")
        limits.check_ops((node.op, x) for block in blocks for node, x, _ in block.walk())
        return cls(blocks)


def _read_block(description: dict[str, Any]) -> Block:
    """Checks a block's JSON description, and returns the block."""
    shape = description["input"]
    if not is_shape(shape) or prod(shape) > MAX_ELEMENTS:
        raise InputError(f"a block's input cannot have the shape {excerpt(shape)}")
    builder, names = BlockBuilder(tuple(shape)), set()
    for name, op, inputs in description["nodes"]:
        if not _NODE_NAME.fullmatch(name) or name in names:
            raise InputError(f"a node needs a name of its own with no dot, not {excerpt(name)}")
        if not all(type(tensor) is int and 0 <= tensor <= builder.last for tensor in inputs):
            raise InputError(f"{name} reads {excerpt(inputs)}, which are not all earlier tensors")
        names.add(name)
        builder.add(name, read_op(op), *inputs)
    return builder.block()
