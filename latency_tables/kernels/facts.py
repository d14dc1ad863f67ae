"""What can be said of a node and its neighbours, for the rules that decide how it runs."""

from collections.abc import Iterator
from typing import NamedTuple

from latency_tables.base.identifiers import digest
from latency_tables.models.graph import ModelGraph, ModelNode

JOINS_PREVIOUS, JOINS_NEXT = "(joins the kernel before)", "(joins the kernel after)"
_POOLING = ("ceil", "counts_padding")
_MULTIPLES = (4, 8, 16)  # that vector units work in


class Fate(NamedTuple):
    """How a node runs: as the main node of a kernel of some name, or inside a neighbour's."""

    kernel: str
    reads_blocked: bool = False
    writes_blocked: bool = False


class State(NamedTuple):
    """Of a tensor, once the fate of the node that makes it is known."""

    blocked: bool = False
    kernel: str = "input"
    last: str = "input"  # the kind of that node


def context(graph: ModelGraph, at: int, states: list[State]) -> str:
    """Equal for nodes whose surroundings are of the same kinds, whatever their sizes."""

    def around(node: ModelNode, depth: int, forward: bool) -> object:
        near = (
            [reader for tensor in node.outputs for reader in graph.readers[tensor][:4]]
            if forward
            else [graph.producer[t] for t in node.inputs[:4] if t in graph.producer]
        )
        others = (around(graph.nodes[each], depth - 1, forward) for each in near if depth)
        return [node.kind, sorted({str(other) for other in others})]

    node = graph.nodes[at]
    sources = [(states[t].blocked, graph.tensors[t].dtype) for t in graph.variables(node)[:4]]
    return digest([around(node, 2, True), around(node, 2, False), sources])


def facts(graph: ModelGraph, at: int, states: list[State]) -> set[str]:
    node = graph.nodes[at]
    return {*_of_inputs(graph, node, states), *_of_settings(graph, node), *_of_readers(graph, node)}


def _of_inputs(graph: ModelGraph, node: ModelNode, states: list[State]) -> Iterator[str]:
    sources = graph.variables(node)
    shapes = [graph.tensors[tensor].shape or () for tensor in sources]
    blocked = [states[tensor].blocked for tensor in sources]
    yield f"{min(len(sources), 3)} inputs"
    yield "inputs blocked" if all(blocked) else "some input plain"
    if len(set(shapes)) > 1:
        yield "shapes differ"
    if shapes:
        yield f"rank {len(shapes[0])}"
    for multiple in _MULTIPLES:
        if all(len(shape) > 1 and shape[1] % multiple == 0 for shape in shapes):
            yield f"channels in {multiple}s"
    for tensor in sources[:2]:
        state, readers = states[tensor], graph.readers[tensor]
        alone = "alone" if len(readers) == 1 and tensor not in graph.outputs else "shared"
        layout = "blocked" if state.blocked else "plain"
        yield f"after {state.last}"
        yield f"after {state.last}, {alone}"
        yield f"after {state.last}, {alone}, {layout}"
        yield f"after {state.last} in {state.kernel}, {alone}, {layout}"
        yield (
            f"after a bare kernel, {alone}"
            if state.kernel.endswith(state.last)
            else "after a fused kernel"
        )
        yield f"in {state.kernel}, {alone}"
        for sibling in (graph.nodes[reader] for reader in readers[:8]):
            if sibling is not node:
                yield f"beside {sibling.kind}"
    for fixed in (graph.tensors[each] for each in node.inputs if each not in sources):
        yield "a constant" if fixed.size == 1 else f"weights of rank {len(fixed.shape or ())}"


def _of_settings(graph: ModelGraph, node: ModelNode) -> Iterator[str]:
    settings = node.settings
    x, y = (graph.tensors[t[0]].shape or () if t else () for t in (node.inputs, node.outputs))
    for name in ("mode", "corners", "spatial", "axes", "order", "counts_padding", "ceil", "new"):
        if name in settings:
            yield f"{name} {settings[name]}"
    if x == y:
        yield "keeps its shape"
    if "groups" in settings and len(x) > 1 < len(y):
        groups = settings["groups"]
        yield "dense" if groups == 1 else "depthwise" if groups == x[1] == y[1] else "grouped"
        for multiple in _MULTIPLES:
            if x[1] < multiple:
                yield f"under {multiple} channels"
            if x[1] % (groups * multiple) == y[1] % (groups * multiple) == 0:
                yield f"groups in {multiple}s"


def _of_readers(graph: ModelGraph, node: ModelNode) -> Iterator[str]:
    readers = [graph.nodes[at] for tensor in node.outputs for at in graph.readers[tensor][:8]]
    for reader in readers:
        yield f"before {reader.kind}"
        if len(readers) == 1:
            yield from (f"its reader has {name}" for name in _POOLING if reader.settings.get(name))
            yield f"only before {reader.kind}"
            yield f"only before {reader.kind} of {len(graph.variables(reader))} inputs"
            following = graph.readers[reader.outputs[0]][:8] if reader.outputs else []
            yield from (f"before {reader.kind}, {graph.nodes[at].kind}" for at in following)
