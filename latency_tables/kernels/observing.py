"""Reads a profile of a model as evidence: each node's fate, and each kernel's time."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.kernels.facts import JOINS_NEXT, JOINS_PREVIOUS, Fate, State, facts
from latency_tables.kernels.features import Described, describe
from latency_tables.kernels.fusion import TO_BLOCKED, TO_PLAIN, fuse
from latency_tables.kernels.geometry import does_arithmetic
from latency_tables.models.graph import ModelGraph
from latency_tables.protocol.messages import KernelTime


class Observed(NamedTuple):
    fates: list[tuple[str, frozenset[str], Fate]]  # each node's kind, facts and fate
    members: list[tuple[int, ...]]  # the nodes of each kernel
    kernels: Described
    ms: Floats  # NaN for a kernel that the profile does not show


@lru_cache(maxsize=65_536)
def _shared(known: frozenset[str]) -> frozenset[str]:
    """One copy of each, since a build holds the facts of 200,000 nodes."""
    return known


def observe(graph: ModelGraph, profile: Sequence[KernelTime]) -> Observed:
    place = {node.name: at for at, node in enumerate(graph.nodes)}
    groups: dict[tuple[int, ...], list[KernelTime]] = defaultdict(list)
    conversions = defaultdict(list)
    for timed in profile:
        if members := tuple(sorted(place[name] for name in timed.nodes if name in place)):
            groups[members].append(timed)
        elif timed.kernel in (TO_BLOCKED, TO_PLAIN):
            conversions[timed.kernel, tuple(timed.shape)].append(timed.ms)

    # A node that is in no kernel was found to be needless.
    fates, node_ms = [Fate(JOINS_PREVIOUS)] * len(graph.nodes), {}
    for members, parts in groups.items():
        chief = max(parts, key=lambda timed: (timed.kernel != "Reshape", timed.ms))
        name, reads, writes = chief.kernel, chief.reads_blocked, chief.writes_blocked

        def rank(at: int, name: str = name) -> tuple[bool, bool, bool]:
            node = graph.nodes[at]
            return does_arithmetic(node), name.endswith(node.kind), bool(graph.variables(node))

        main = max(members, key=rank)
        for at in members:
            fates[at] = Fate(JOINS_NEXT if at < main else JOINS_PREVIOUS)
        fates[main], node_ms[main] = Fate(name, reads, writes), sum(each.ms for each in parts)

    seen = []

    def replay(graph: ModelGraph, at: int, states: list[State]) -> Fate:
        seen.append((graph.nodes[at].kind, _shared(frozenset(facts(graph, at, states))), fates[at]))
        return fates[at]

    kernels, ms = fuse(graph, replay)[0], []
    for kernel in kernels:
        if kernel.converts is None:
            ms.append(node_ms[kernel.main])
        else:
            found = conversions[kernel.name, graph.tensors[kernel.converts].shape or ()]
            ms.append(found.pop(0) if found else np.nan)
    return Observed(seen, list(groups), describe(graph, kernels), np.array(ms, float))
