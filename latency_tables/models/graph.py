"""Describes what a model file computes, in one form for both formats and without its weights."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypedDict

from latency_tables.models.shapes import Declared as Declared
from latency_tables.models.shapes import Dims as Dims
from latency_tables.models.shapes import Shapes as Shapes
from latency_tables.models.shapes import is_open as is_open
from latency_tables.models.shapes import read_shapes as read_shapes
from latency_tables.models.shapes import settle_shapes as settle_shapes
from latency_tables.models.shapes import spell as spell

MAX_NODES = 100_000


class Tensor(NamedTuple):
    """What is known of a model's tensor without its values."""

    shape: Dims | None
    """This includes the batch. It is None where it depends on the data."""
    dtype: str
    constant: bool = False
    """Whether it is stored in the file, or worked out from such tensors when the model loads."""

    @property
    def size(self) -> int:
        """The number of its elements, or 1 if its shape is unknown."""
        return prod(self.shape or ())


class NodeSettings(TypedDict, total=False):
    """Whatever changes a node's cost, apart from its tensors. A node has only the keys that apply.

    Kernel tables store rules that quote these keys and their values, so neither may be respelled.
    """

    kernel: list[int]
    """A window's size along each axis. Every window has this key and the next three."""
    stride: list[int]
    dilation: list[int]
    groups: int
    """The groups of a convolution. A pooling has one for each channel."""
    counts_padding: bool
    """Whether an ONNX pooling includes the padding in its mean."""
    ceil: bool
    """Whether an ONNX pooling rounds its output's size up."""
    new: bool
    """Whether this is ONNX's AveragePool from opset 19 on, which has a slower kernel."""
    axes: list[int]
    """The axes that it reduces, joins, splits or normalises, counted from zero."""
    order: list[int]
    """The permutation of a transposition."""
    spatial: bool
    """Whether a padding leaves the batch and the channels alone."""
    corners: str
    """How a resize maps coordinates."""
    mode: str
    """Any other choice of algorithm. For Gemm it is two digits: transA and transB."""


class ModelNode(NamedTuple):
    """One operation of a model."""

    name: str
    """This is unique in its model."""
    kind: str
    """The operation as its format names it, such as `Conv` or `CONV_2D`."""
    inputs: tuple[int, ...]
    """These and the outputs are indices into `ModelGraph.tensors`."""
    outputs: tuple[int, ...]
    settings: NodeSettings


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """A model's nodes in running order, less those that a runtime works out once, at loading."""

    format: str
    nodes: list[ModelNode]
    tensors: list[Tensor]
    inputs: dict[str, int]
    """The index of each input's tensor, by the input's name."""
    outputs: list[int]

    @cached_property
    def producer(self) -> dict[int, int]:
        """The index of the node that writes each tensor. Inputs and constants have none."""
        return {tensor: at for at, node in enumerate(self.nodes) for tensor in node.outputs}

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """The indices of the nodes that read each tensor, in running order."""
        readers: dict[int, list[int]] = {tensor: [] for tensor in range(len(self.tensors))}
        for at, node in enumerate(self.nodes):
            for tensor in dict.fromkeys(node.inputs):
                readers[tensor].append(at)
        return readers

    @property
    def input_shapes(self) -> dict[str, list[int]]:
        """Each input's shape, by its name. An unknown shape is an empty list."""
        return {name: list(self.tensors[at].shape or ()) for name, at in self.inputs.items()}

    def variables(self, node: ModelNode) -> list[int]:
        """Returns the node's inputs that are not constants."""
        return [tensor for tensor in node.inputs if not self.tensors[tensor].constant]

    def plain(self) -> list[Any]:
        """Returns the graph as a value that `json.dumps` takes, and that `from_plain` reads back.

        The graph, each node and each tensor become lists of their fields, in the order in which
        their classes declare them. Databases hold jobs in this form, so a new field has to go last
        and have a default.
        """
        return [self.format, self.nodes, self.tensors, self.inputs, self.outputs]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "ModelGraph":
        """Returns the graph that `plain` gave, whether or not it has been through JSON since."""
        model_format, nodes, tensors, inputs, outputs = plain
        return cls(
            format=model_format,
            nodes=[_with_tuples(ModelNode(*fields)) for fields in nodes],
            tensors=[_with_tuple_shape(Tensor(*fields)) for fields in tensors],
            inputs=inputs,
            outputs=outputs,
        )


def _with_tuples(node: ModelNode) -> ModelNode:
    return node._replace(inputs=tuple(node.inputs), outputs=tuple(node.outputs))


def _with_tuple_shape(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape is None else tensor._replace(shape=tuple(tensor.shape))


def unique_name(name: str, kind: str, position: int, taken: set[str]) -> str:
    """Returns a name for a node that no earlier node has, and adds it to those taken."""
    if not name or name in taken:
        name = f"{name or kind}#{position}"
    taken.add(name)
    return name
