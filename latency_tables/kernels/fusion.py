"""Groups a model's nodes into the kernels that a target will run."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from latency_tables.kernels.conditions import TensorOrigin
from latency_tables.kernels.rules import JOINS_NEXT, JOINS_PREVIOUS, Placement
from latency_tables.models.graph import ModelGraph

# The kernels that change a tensor's layout have these names, whatever the runtime.
TO_BLOCKED, TO_PLAIN = "nchwc.ReorderInput", "nchwc.ReorderOutput"

PlaceNode = Callable[[ModelGraph, int, list[TensorOrigin]], Placement]
"""Says where the node at an index runs, as `FusionRules.place` does."""


class Kernel(NamedTuple):
    """One routine that the runtime calls. Nodes and tensors are given by their indices."""

    name: str
    main_node: int
    """The node that does its main work. A change of layout has the node that it serves here."""
    nodes: list[int]
    """All the nodes that it stands for. A change of layout has none."""
    reads_blocked: bool = False
    converted_tensor: int | None = None
    """The tensor whose layout it changes, if that is what it does."""

    def result(self, graph: ModelGraph) -> int:
        """Returns the tensor that the kernel writes."""
        if self.converted_tensor is not None:
            return self.converted_tensor
        last = graph.nodes[max(self.nodes)]
        return (last.outputs or last.inputs)[0]


class FusedGraph(NamedTuple):
    """A graph's kernels in running order, and the origin of each of its tensors."""

    kernels: list[Kernel]
    origins: list[TensorOrigin]


def fuse(
    graph: ModelGraph, place: PlaceNode, blocked_inputs: bool = False, plain_outputs: bool = True
) -> FusedGraph:
    """Groups a graph's nodes into kernels, and adds a kernel for each change of layout.

    A whole model takes and gives plain tensors. A block from the middle of a net may be given
    `blocked_inputs`, and without `plain_outputs` its results keep the layout that they have.
    """
    walk = _KernelGrouper(graph, blocked_inputs)
    for index in range(len(graph.nodes)):
        walk.add_node(index, place(graph, index, walk.origins))
    if plain_outputs:
        walk.convert(graph.outputs, blocked=False, reader=len(graph.nodes) - 1)
    return FusedGraph(walk.kernels, walk.origins)


class _KernelGrouper:
    """The kernels of a graph so far, while its nodes are added in running order."""

    def __init__(self, graph: ModelGraph, blocked_inputs: bool) -> None:
        self._graph = graph
        self.kernels: list[Kernel] = []
        self.origins = [TensorOrigin(blocked_inputs)] * len(graph.tensors)
        self._writers: dict[int, Kernel] = {}
        self._converted: set[int] = set()
        # For each tensor, these nodes wait to join the kernel that reads it.
        self._waiting: dict[int, list[int]] = {}

    def add_node(self, index: int, placement: Placement) -> None:
        """Gives a node a kernel of its own, or fuses it with a neighbour."""
        node = self._graph.nodes[index]
        inputs = self._graph.variables(node)
        members = [waiting for tensor in inputs for waiting in self._waiting.pop(tensor, [])]
        members.append(index)
        written = [tensor for tensor in inputs if tensor in self._writers]

        kernel = None
        blocked = bool(inputs) and self.origins[inputs[0]].blocked
        if placement.kernel not in (JOINS_PREVIOUS, JOINS_NEXT):
            self.convert(inputs, placement.reads_blocked, index)
            kernel = Kernel(placement.kernel, index, members, placement.reads_blocked)
            self.kernels.append(kernel)
            blocked = placement.writes_blocked
        elif placement.kernel == JOINS_NEXT and self._is_read(node.outputs[:1]):
            self._waiting[node.outputs[0]] = members
        elif written:
            joined = min(written, key=self._reluctance_to_fuse)
            kernel, blocked = self._writers[joined], self.origins[joined].blocked
            kernel.nodes.extend(members)
            self.convert(inputs, blocked, index)

        for tensor in node.outputs:
            self.origins[tensor] = TensorOrigin(blocked, kernel.name if kernel else "", node.kind)
            if kernel:
                self._writers[tensor] = kernel

    def convert(self, tensors: Iterable[int], blocked: bool, reader: int) -> None:
        """Adds a change of layout for each tensor that is not yet as the node `reader` needs it."""
        for tensor in tensors:
            if self.origins[tensor].blocked == blocked or tensor in self._converted:
                continue
            self._converted.add(tensor)
            name = TO_BLOCKED if blocked else TO_PLAIN
            served = reader if blocked else self._graph.producer.get(tensor, reader)
            self.kernels.append(
                Kernel(name, served, [], reads_blocked=not blocked, converted_tensor=tensor)
            )

    def _is_read(self, tensors: Iterable[int]) -> bool:
        return any(self._graph.readers[tensor] for tensor in tensors)

    def _reluctance_to_fuse(self, tensor: int) -> tuple[int, int]:
        """Ranks the inputs of a node, such as a sum, that could join either of two kernels.

        Runtimes prefer the input with the fewest readers, and then the kernel with fewest nodes.
        """
        return len(self._graph.readers[tensor]), len(self._writers[tensor].nodes)
