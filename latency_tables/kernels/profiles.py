"""Matches a profile with its model's graph: where each node ran, and what each kernel took."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from latency_tables.kernels.conditions import TensorOrigin, conditions_of
from latency_tables.kernels.features import describe
from latency_tables.kernels.fusion import TO_BLOCKED, TO_PLAIN, fuse
from latency_tables.kernels.geometry import does_arithmetic
from latency_tables.kernels.levelling import ProfiledKernels
from latency_tables.kernels.rules import JOINS_NEXT, JOINS_PREVIOUS, Placement
from latency_tables.models.graph import Dims, ModelGraph
from latency_tables.protocol.messages import KernelTime

NodeGroup = tuple[int, ...]
"""The indices of the nodes that ran as one kernel, in order."""


class ObservedNode(NamedTuple):
    """One example for a fusion rule: the conditions that held for a node, and where it ran."""

    kind: str
    conditions: frozenset[str]
    placement: Placement


class ObservedNet(NamedTuple):
    """What one profile shows of a net."""

    nodes: list[ObservedNode]
    groups: list[NodeGroup]
    kernels: ProfiledKernels


def observe(graph: ModelGraph, profile: Sequence[KernelTime]) -> ObservedNet:
    """Reads a profile of the model that has this graph."""
    groups, conversion_ms = _sort_entries(graph, profile)
    # A node that is in no kernel was optimised away, which is as free as joining another.
    placements = [Placement(JOINS_PREVIOUS)] * len(graph.nodes)
    ms_by_main_node = {}
    for group, entries in groups.items():
        # A runtime may wrap a kernel in reshapes, which then count as a part of it.
        chief = max(entries, key=lambda entry: (entry.kernel != "Reshape", entry.ms))
        main_node = _main_node(graph, group, chief.kernel)
        for index in group:
            placements[index] = Placement(JOINS_NEXT if index < main_node else JOINS_PREVIOUS)
        placements[main_node] = Placement(chief.kernel, chief.reads_blocked, chief.writes_blocked)
        ms_by_main_node[main_node] = sum(entry.ms for entry in entries)

    nodes = []

    def place_as_observed(graph: ModelGraph, index: int, origins: list[TensorOrigin]) -> Placement:
        """Follows the profile, and records the node as an example for the fusion rules."""
        node = graph.nodes[index]
        conditions = _interned(frozenset(conditions_of(graph, node, origins)))
        nodes.append(ObservedNode(node.kind, conditions, placements[index]))
        return placements[index]

    kernels = fuse(graph, place_as_observed).kernels
    ms = np.full(len(kernels), np.nan)
    for index, kernel in enumerate(kernels):
        if kernel.converted_tensor is None:
            ms[index] = ms_by_main_node[kernel.main_node]
            continue
        unclaimed = conversion_ms[kernel.name, graph.tensors[kernel.converted_tensor].shape or ()]
        if unclaimed:
            ms[index] = unclaimed.pop(0)
    return ObservedNet(nodes, list(groups), ProfiledKernels(describe(graph, kernels), ms))


def _sort_entries(
    graph: ModelGraph, profile: Sequence[KernelTime]
) -> tuple[dict[NodeGroup, list[KernelTime]], defaultdict[tuple[str, Dims], list[float]]]:
    """Returns the profile's entries by their nodes, and the times of its changes of layout.

    A change of layout names no node, so those are listed by their kernel's name and their shape.
    """
    index_of = {node.name: index for index, node in enumerate(graph.nodes)}
    groups, conversion_ms = defaultdict(list), defaultdict(list)
    for entry in profile:
        group = tuple(sorted(index_of[name] for name in entry.nodes if name in index_of))
        if group:
            groups[group].append(entry)
        elif entry.kernel in (TO_BLOCKED, TO_PLAIN):
            conversion_ms[entry.kernel, tuple(entry.shape)].append(entry.ms)
    return groups, conversion_ms


def _main_node(graph: ModelGraph, group: NodeGroup, kernel_name: str) -> int:
    """Returns the node that does a kernel's arithmetic, or else the one that it is named after."""

    def rank(index: int) -> tuple[bool, bool, bool]:
        node = graph.nodes[index]
        return does_arithmetic(node), kernel_name.endswith(node.kind), bool(graph.variables(node))

    return max(group, key=rank)


@lru_cache(maxsize=65_536)
def _interned(conditions: frozenset[str]) -> frozenset[str]:
    """Returns one shared copy of equal sets, since a build holds those of 200,000 nodes."""
    return conditions
