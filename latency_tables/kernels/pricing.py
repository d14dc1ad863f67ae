"""Prices a model's graph as the sum of the kernels that a target will run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.kernels.costs import WORK_REACH, Cost
from latency_tables.kernels.features import FEATURES, LIMITED, WORK, Described, describe
from latency_tables.kernels.fusion import Kernel, Rules, fuse
from latency_tables.models.graph import ModelGraph


@dataclass(frozen=True, kw_only=True)
class KernelRows:
    """The body of a kernel table, as its file holds it."""

    model_format: str
    level: dict[str, Any]
    rules: dict[str, Any]
    exceptions: dict[str, Any]
    rows: list[dict[str, Any]]


class Priced(NamedTuple):
    ms: Floats  # NaN where there is no price
    sd: Floats  # relative
    missing: dict[int, str]  # why, by kernel

    def doubt_ms(self, kernels: Described) -> float:
        """One standard deviation of the sum. Equal kernels are wrong in the same way."""
        groups = np.unique(kernels.features[:, WORK], return_inverse=True)[1]
        return float(np.linalg.norm(np.bincount(groups, self.ms * self.sd)))


class Pricer:
    """The part of a kernel table that gives milliseconds."""

    def __init__(self, rules: Rules, rows: list[dict[str, Any]]) -> None:
        self.rules = rules
        self._costs: dict[str, list[Cost]] = defaultdict(list)
        for cost in map(Cost, rows):
            cost.check()
            self._costs[cost.row["kernel"]].append(cost)

    def kernels(self, graph: ModelGraph) -> tuple[list[Kernel], Described]:
        kernels = fuse(graph, self.rules.fate)[0]
        return kernels, describe(graph, kernels)

    def price(self, kernels: Described, room: float = 1) -> Priced:
        """A kernel is missing unless one with `room` times its work would have a price too."""
        features, missing = kernels.features, {}
        ms, sd = np.full((2, len(features)), np.nan)
        by_family = defaultdict(list)
        for at, family in enumerate(kernels.families):
            if np.isnan(features[at, 0]):
                missing[at] = f"{family} on a shape that only running the model shows"
            else:
                by_family[family].append(at)
        for family, listed in by_family.items():
            left, why = np.array(listed), [family] * len(listed)
            for cost in self._costs.get(family, ()):
                excess = cost.excess(features[left], room)
                fits = left[~excess.any(axis=1)]
                ms[fits], sd[fits] = cost.ms(features[fits]), cost.row["sd"]
                left, columns = left[excess.any(axis=1)], excess[excess.any(axis=1)].argmax(axis=1)
                why = [
                    f"{family} with {FEATURES[LIMITED][c]} {features[at, LIMITED][c]:,.0f}"
                    for at, c in zip(left, columns, strict=True)
                ]
            missing |= dict(zip(left.tolist(), why, strict=True))
        return Priced(ms, sd, missing)

    def missing(self, graph: ModelGraph) -> list[str]:
        """Names the kernels that have no price, or more work than any that was measured."""
        kernels, described = self.kernels(graph)
        return name_missing(graph, kernels, self.price(described, WORK_REACH).missing)


def name_missing(graph: ModelGraph, kernels: list[Kernel], missing: dict[int, str]) -> list[str]:
    places = defaultdict(list)
    # One shape that depends on the data leaves all those after it unknown too.
    for at in sorted(at for at in missing if is_beyond_cover(missing[at]))[:1] or sorted(missing):
        places[missing[at]].append(graph.nodes[kernels[at].main].name)
    return [
        f"{why} at {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1)
        for why, names in places.items()
    ]


def is_beyond_cover(name: str) -> bool:
    return "only running the model shows" in name
