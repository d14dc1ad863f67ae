"""Prices the kernels that a target will run for a model, and explains any that have no price."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats, Indices
from latency_tables.kernels.costs import WORK_HEADROOM, CostModel, FamilyCost
from latency_tables.kernels.features import KernelFeatures, describe
from latency_tables.kernels.fusion import Kernel, fuse
from latency_tables.kernels.levelling import Levelling
from latency_tables.kernels.rules import FusionRule, FusionRules, Placement
from latency_tables.models.graph import ModelGraph

_DEPENDS_ON_DATA = "on a shape that only running the model shows"


@dataclass(frozen=True, kw_only=True)
class KernelRows:
    """The body of a kernel table, as its file holds it."""

    model_format: str
    level: Levelling
    """Prices do not depend on this. It lets --cover treat new profiles as the build treated its."""
    rules: dict[str, FusionRule]
    """The fusion rule for each kind of node."""
    exceptions: dict[str, Placement]
    """The placements that overrule those rules, as in `FusionRules`."""
    rows: list[FamilyCost]
    """A family may have several rows. A kernel takes the first whose limits it is within."""


class KernelPrices(NamedTuple):
    """The prices of some kernels. Each array has an entry for each kernel."""

    ms: Floats
    """This is NaN for a kernel that has no price."""
    relative_sd: Floats
    missing: dict[int, str]
    """Says what the table lacks, by the index of each kernel that has no price."""

    def total_sd_ms(self, features: KernelFeatures) -> float:
        """Returns the standard deviation of the sum of the prices.

        Kernels with equal work count as repeats, whose errors add up. Others are independent.
        """
        repeats = np.unique(features["work"], return_inverse=True)[1]
        return float(np.linalg.norm(np.bincount(repeats, self.ms * self.relative_sd)))


class Pricer:
    """Turns a graph into kernels, and kernels into milliseconds, as a table's body says."""

    def __init__(self, body: KernelRows) -> None:
        """Raises a ValueError if the body is malformed or needs an unknown feature."""
        self.rules = FusionRules(body.rules, body.exceptions)
        self._models: dict[str, list[CostModel]] = {}
        for row in body.rows:
            self._models.setdefault(row.family, []).append(CostModel(row))

    def kernels(self, graph: ModelGraph) -> tuple[list[Kernel], KernelFeatures]:
        """Returns the kernels that the target will run for a whole model, and their features."""
        kernels = fuse(graph, self.rules.place).kernels
        return kernels, describe(graph, kernels)

    def price(self, features: KernelFeatures, work_factor: float = 1) -> KernelPrices:
        """Prices each kernel that would be within the limits with `work_factor` times its work."""
        count = len(features)
        prices = KernelPrices(np.full(count, np.nan), np.full(count, np.nan), {})
        for index in np.flatnonzero(~features.has_shape).tolist():
            prices.missing[index] = f"{features.families[index]} {_DEPENDS_ON_DATA}"
        for family, members in features.by_family(features.has_shape).items():
            self._price_family(family, members, features, work_factor, prices)
        return prices

    def missing(self, graph: ModelGraph) -> list[str]:
        """Names the kernels that have no price, or more work than any that was measured."""
        kernels, features = self.kernels(graph)
        return name_missing(graph, kernels, self.price(features, WORK_HEADROOM).missing)

    def _price_family(
        self,
        family: str,
        members: Indices,
        features: KernelFeatures,
        work_factor: float,
        prices: KernelPrices,
    ) -> None:
        """Fills in `prices` for the kernels of one family, whose indices are `members`."""
        unpriced, reasons = members, [family] * len(members)
        for model in self._models.get(family, ()):
            over_limits = model.over_limits(features.values[unpriced], work_factor)
            is_over = over_limits.any(axis=1)
            priced, unpriced = unpriced[~is_over], unpriced[is_over]
            prices.ms[priced] = model.ms(features.values[priced])
            prices.relative_sd[priced] = model.relative_sd
            exceeded = [model.limited_features[at] for at in over_limits[is_over].argmax(axis=1)]
            reasons = [
                f"{family} with {name} {features[name][index]:,.0f}"
                for index, name in zip(unpriced, exceeded, strict=True)
            ]
        prices.missing.update(zip(unpriced.tolist(), reasons, strict=True))


def name_missing(graph: ModelGraph, kernels: list[Kernel], missing: dict[int, str]) -> list[str]:
    """Returns a phrase for each thing that is missing, with the first node that needs it."""
    indices = sorted(missing)
    # One shape that depends on the data leaves all those after it unknown, so only it is named.
    shapeless = [index for index in indices if is_beyond_cover(missing[index])]
    nodes_by_reason = defaultdict(list)
    for index in shapeless[:1] or indices:
        nodes_by_reason[missing[index]].append(graph.nodes[kernels[index].main_node].name)
    return [
        f"{reason} at {first} and {len(others)} more" if others else f"{reason} at {first}"
        for reason, (first, *others) in nodes_by_reason.items()
    ]


def is_beyond_cover(name: str) -> bool:
    """Says whether a phrase about a missing kernel names one that --cover cannot add."""
    return _DEPENDS_ON_DATA in name
