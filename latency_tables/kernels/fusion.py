"""From a model's nodes to the kernels that a target will run, by rules learned on that target."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from latency_tables.kernels.facts import JOINS_NEXT, JOINS_PREVIOUS, Fate, State, context, facts
from latency_tables.models.graph import ModelGraph

TO_BLOCKED, TO_PLAIN = "nchwc.ReorderInput", "nchwc.ReorderOutput"

# A rule is [fact, rule if it holds, rule if not], or a fate: [kernel, reads, writes].
Rule = list[Any]


class Kernel(NamedTuple):
    name: str
    main: int  # its main node; for a change of layout, the node that makes or reads the tensor
    nodes: list[int]
    reads_blocked: bool = False
    converts: int | None = None  # the tensor whose layout it changes

    def result(self, graph: ModelGraph) -> int:
        if self.converts is not None:
            return self.converts
        last = graph.nodes[max(self.nodes)]
        return (*last.outputs, *last.inputs)[0]


@dataclass(frozen=True)
class Rules:
    by_kind: dict[str, Rule]
    by_context: dict[str, Rule] = field(default_factory=dict)  # exceptions that --cover has seen

    def check(self) -> None:
        rules = [*self.by_kind.values(), *self.by_context.values()]
        for name, holds, fails in rules:  # it grows by each rule's branches
            if {type(name), type(holds)} == {str, list}:
                rules += [holds, fails]
            elif (type(name), type(holds), type(fails)) != (str, bool, bool):
                raise ValueError("its rules are malformed")

    def fate(self, graph: ModelGraph, at: int, states: list[State]) -> Fate:
        kind = graph.nodes[at].kind
        rule = self.by_context.get(context(graph, at, states)) if self.by_context else None
        # A kind never seen is taken to run on its own, and will have no price.
        rule = rule or self.by_kind.get(kind, [kind, False, False])
        known = facts(graph, at, states) if isinstance(rule[1], list) else ()
        while isinstance(rule[1], list):
            rule = rule[1] if rule[0] in known else rule[2]
        return Fate(*rule)


def fuse(
    graph: ModelGraph,
    fate_of: Callable[[ModelGraph, int, list[State]], Fate],
    blocked_inputs: bool = False,
    open_ended: bool = False,
) -> tuple[list[Kernel], list[State]]:
    """Also each tensor's state. An `open_ended` graph is a block, whose output stays as it is."""
    states = [State(blocked_inputs)] * len(graph.tensors)
    kernels: list[Kernel] = []
    host: dict[int, Kernel] = {}  # by tensor
    waiting: dict[int, list[int]] = {}  # by tensor: nodes that join the kernel which reads it
    converted: set[int] = set()

    def convert(tensors: Collection[int], blocked: bool, reader: int) -> None:
        for tensor in tensors:
            if states[tensor].blocked != blocked and tensor not in converted:
                converted.add(tensor)
                at = reader if blocked else graph.producer.get(tensor, reader)
                name = TO_BLOCKED if blocked else TO_PLAIN
                kernels.append(Kernel(name, at, [], not blocked, tensor))

    for at, node in enumerate(graph.nodes):
        fate, sources = fate_of(graph, at, states), graph.variables(node)
        members = [each for tensor in sources for each in waiting.pop(tensor, [])] + [at]
        kernel, blocked = None, any(states[tensor].blocked for tensor in sources[:1])
        if fate.kernel == JOINS_NEXT and node.outputs and graph.readers[node.outputs[0]]:
            waiting[node.outputs[0]] = members
        elif fate.kernel in (JOINS_PREVIOUS, JOINS_NEXT):
            # Of two kernels that could take it in, it is one that has not taken much yet.
            hosted = [tensor for tensor in sources if tensor in host]
            for tensor in sorted(hosted, key=lambda t: (len(graph.readers[t]), len(host[t].nodes)))[
                :1
            ]:
                kernel, blocked = host[tensor], states[tensor].blocked
                kernel.nodes.extend(members)
                convert(sources, blocked, at)
        else:
            convert(sources, fate.reads_blocked, at)
            kernels.append(kernel := Kernel(fate.kernel, at, members, fate.reads_blocked))
            blocked = fate.writes_blocked
        for tensor in node.outputs:
            states[tensor] = State(blocked, kernel.name if kernel else "", node.kind)
            if kernel:
                host[tensor] = kernel
    if not open_ended:
        convert(graph.outputs, False, len(graph.nodes) - 1)
    return kernels, states
