"""Fusion rules, which predict the kernel that each node of a model will run in."""

from dataclasses import dataclass, field

from latency_tables.kernels.conditions import TensorOrigin, conditions_of, neighbourhood_key
from latency_tables.models.graph import ModelGraph

JOINS_PREVIOUS, JOINS_NEXT = "(joins the kernel before)", "(joins the kernel after)"


@dataclass(frozen=True, order=True)
class Placement:
    """Where a node runs: as the main node of a kernel, or fused into a neighbour's kernel."""

    kernel: str
    """The runtime's name for the node's own kernel, or else JOINS_PREVIOUS or JOINS_NEXT."""
    reads_blocked: bool = False
    writes_blocked: bool = False


@dataclass(frozen=True)
class Branch:
    """A step of a rule that tests one of the texts from `conditions_of`."""

    condition: str
    if_true: int
    if_false: int
    """This and `if_true` are the indices of the steps to take next."""


@dataclass(frozen=True)
class FusionRule:
    """A decision tree that places the nodes of one kind.

    Its steps are listed leaves first. For example, "a Relu joins a convolution before it" is:

        steps = [Placement(JOINS_PREVIOUS), Placement("Relu"), Branch("after Conv", 0, 1)]
        start = 2
    """

    steps: list[Branch | Placement]
    start: int

    def __post_init__(self) -> None:
        # Branches may only point backwards, so that every walk ends.
        points_back = all(
            0 <= step.if_true < index and 0 <= step.if_false < index
            for index, step in enumerate(self.steps)
            if isinstance(step, Branch)
        )
        if not (points_back and 0 <= self.start < len(self.steps)):
            raise ValueError("its fusion rules are malformed")


class RuleBuilder:
    """Collects the steps of a rule, leaves first. Equal steps are stored once."""

    def __init__(self) -> None:
        self._indices: dict[Branch | Placement, int] = {}

    def add(self, step: Branch | Placement) -> int:
        """Adds a step, and returns its index."""
        return self._indices.setdefault(step, len(self._indices))

    def rule(self, start: int) -> FusionRule:
        """Returns the rule that begins at one of the steps added."""
        return FusionRule(list(self._indices), start)


@dataclass(frozen=True)
class FusionRules:
    """All that a table knows of how its target fuses nodes."""

    by_kind: dict[str, FusionRule]
    exceptions: dict[str, Placement] = field(default_factory=dict)
    """The placements that --cover saw a rule get wrong, by `neighbourhood_key`."""

    def place(self, graph: ModelGraph, index: int, origins: list[TensorOrigin]) -> Placement:
        """Returns where the node at an index runs, given the origins of the tensors before it."""
        node = graph.nodes[index]
        if self.exceptions:
            exception = self.exceptions.get(neighbourhood_key(graph, node, origins))
            if exception:
                return exception
        rule = self.by_kind.get(node.kind)
        if rule is None:
            # A kind that was never seen is taken to run on its own, and will have no price.
            return Placement(node.kind)
        step = rule.steps[rule.start]
        if isinstance(step, Placement):
            return step
        conditions = conditions_of(graph, node, origins)
        while isinstance(step, Branch):
            step = rule.steps[step.if_true if step.condition in conditions else step.if_false]
        return step
