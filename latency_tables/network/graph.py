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
from latency_tables.network.fragment_format import read_fragment
from latency_tables.network.op_fields import is_shape
from latency_tables.network.ops import (
    Attention,
    BatchNorm,
    Conv,
    Exported,
    LayerNorm,
    Op,
    Shape,
    describe_op,
    read_op,
)
from latency_tables.network.swaps import read_swaps, swapped

MAX_ELEMENTS = 2**29

# These limit what `Network.read` accepts, and so the time and memory that writing a model takes.
# For comparison, a net as deep as DenseNet-264 has about 1,000 nodes.
MAX_NODES = 5_000
MAX_NODE_INPUTS = 25_000
MAX_NORMS_AND_ATTENTIONS = 1_000  # Each of these becomes tens of nodes in a file.
MAX_CHANNELS = 1_000_000
MAX_WEIGHTS = 2**31
MAX_EXPORTED_CHARS = 2**22
MAX_EXPORTED_LINKS = 100_000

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
    def read(cls, description: list[dict[str, Any]], max_weights: int = MAX_WEIGHTS) -> "Network":
        """Returns the network that `describe` described.

        The description may come from anyone. One that is malformed or over a limit raises an
        InputError. An exported block's weights count as its graph has them, whatever it declares.
        """
        try:
            _require_few_nodes(description)
            blocks = tuple(_read_block(block) for block in description)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(f"this is not a network's description: {excerpt(error)}") from None
        for before, after in pairwise(blocks):
            if before.output != after.input:
                raise InputError(f"a block gives {before.output}, and the next takes {after.input}")
        _require_cheap_to_write(blocks, max_weights)
        return cls(blocks)


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InputError(f"a network may have at most {limit:,} {what}, and this has {count:,}")


def _require_few_nodes(description: list[dict[str, Any]]) -> None:
    """Refuses a description that is empty or too long, before any of it is built."""
    if not isinstance(description, list | tuple) or not description:
        raise InputError("a network's description is a list of one or more blocks")
    _require_at_most(MAX_NODES, len(description), "blocks")
    _require_at_most(MAX_NODES, sum(len(block["nodes"]) for block in description), "nodes")
    input_count = sum(len(inputs) for block in description for _, _, inputs in block["nodes"])
    _require_at_most(MAX_NODE_INPUTS, input_count, "inputs of nodes")


def _read_block(description: dict[str, Any]) -> Block:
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


def _require_cheap_to_write(blocks: tuple[Block, ...], max_weights: int) -> None:
    """Refuses blocks whose model file would be too large, or too costly to write."""
    weights = channels = norms_and_attentions = exported_chars = exported_links = 0
    for block in blocks:
        for node, x, y in block.walk():
            if isinstance(node.op, Exported):
                exported_chars += len(node.op.fragment)
                _require_at_most(MAX_EXPORTED_CHARS, exported_chars, "characters of exported graph")
                fragment = read_fragment(node.op.fragment)
                exported_links += fragment.link_count
                weights += max(fragment.weight_count, node.op.params)
            else:
                weights += sum(map(prod, node.op.weights(x).values()))
            # An int8 file lists a scale for each of these channels, outside its streamed weights.
            if isinstance(node.op, Conv | BatchNorm):
                channels += y[0]
            if isinstance(node.op, LayerNorm | Attention):
                norms_and_attentions += 1
    _require_at_most(max_weights, weights, "parameters")
    _require_at_most(MAX_NORMS_AND_ATTENTIONS, norms_and_attentions, "layer norms and attentions")
    _require_at_most(MAX_EXPORTED_LINKS, exported_links, "uses of tensors in exported graphs")
    _require_at_most(MAX_CHANNELS, channels, "channels in its convolutions and batch norms")
