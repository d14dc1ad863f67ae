"""Adds to a kernel table what some models need, and leaves the rest of it as it is."""

from dataclasses import replace

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.building.build import Round
from latency_tables.building.visit_log import VisitLog, by_label, latencies, quietest
from latency_tables.building.work import ModelSubject, NetworkSubject, Work
from latency_tables.errors import MeasurementError
from latency_tables.kernels.conditions import TensorOrigin, neighbourhood_key
from latency_tables.kernels.cost_learning import fit_few_kernels
from latency_tables.kernels.costs import WORK_HEADROOM, FamilyCost
from latency_tables.kernels.features import KernelFeatures
from latency_tables.kernels.fusion import fuse
from latency_tables.kernels.pricing import KernelRows, Pricer
from latency_tables.kernels.profiles import ObservedNet, observe
from latency_tables.kernels.rules import Placement
from latency_tables.models.graph import ModelGraph
from latency_tables.protocol.messages import Upload
from latency_tables.protocol.target import Target
from latency_tables.tables.heading import Heading
from latency_tables.tables.kernel_table import KernelTable

_VISITS_PER_ROUND, _MOST_ROUNDS = 3, 4
_REFERENCE_NETS = 6
# An exception changes what the rules make of the nodes after it, so finding all takes a few passes.
_EXCEPTION_PASSES = 4


class CoverBuild:
    """Profiles those of the models that the base table cannot price, and adds their kernels.

    Some of the base's reference nets are timed too, to tell today's pace from that of its build.
    """

    def __init__(
        self, base: KernelTable, target: Target, models: list[tuple[Upload, ModelGraph]]
    ) -> None:
        self._base, self._target = base, target
        self._models = {
            f"cover-{number}": (upload, graph)
            for number, (upload, graph) in enumerate(models)
            if base.missing(graph)
        }
        references = base.heading.references[:_REFERENCE_NETS]
        self._references = {f"again-{number}": net for number, net in enumerate(references)}

    def next_round(self, log: VisitLog) -> Round:
        """Asks for the models that have no undisturbed profile yet."""
        profiles = by_label(log.tried("profile"))
        work = []
        for label, (upload, _) in self._models.items():
            visits = profiles.get(label, [])
            errors = [visit.error for visit in visits if visit.error]
            if errors:
                raise MeasurementError(f"a model to cover could not be measured: {errors[0]}")
            if len(visits) >= _VISITS_PER_ROUND * _MOST_ROUNDS and quietest(visits)[0].crowded:
                raise MeasurementError("the device is too busy to profile a model to cover")
            if all(visit.crowded for visit in visits):
                work.append(Work("profile", label, ModelSubject(upload=upload)))
        if work:
            work += [
                Work("reference", label, NetworkSubject(description=net.network or []))
                for label, net in self._references.items()
            ]
        return Round(work * _VISITS_PER_ROUND, None)

    def table(self, log: VisitLog) -> KernelTable:
        """Returns the base table with exceptions to its rules, and rows for the missing kernels."""
        if not self._models:
            return self._base
        body, pace = self._base.body, self._pace(log)
        profiles = by_label(log.tried("profile"))
        features, shares_ms = [], []
        for label, (_, graph) in self._models.items():
            visits = quietest(profiles[label])
            observed = [observe(graph, visit.kernels) for visit in visits]
            body = _with_exceptions(body, graph, observed[0])
            total_ms = float(np.median(latencies(visits)))
            repeats_ms = [body.level.shares_ms(net.kernels, total_ms) for net in observed]
            features.append(observed[0].kernels.features)
            shares_ms.append(np.median(repeats_ms, axis=0) / pace)
        rows = self._missing_rows(KernelFeatures.joined(features), np.concatenate(shares_ms))

        added = tuple(row.family for row in rows)
        source = replace(self._base.source, extends=self._base.id, added=added)
        created_now = Heading(source=source).created
        # The target is the base's, but perhaps under another device's name.
        heading = replace(
            self._base.heading, target=self._target, source=source, created=created_now
        )
        return KernelTable.new(heading, replace(body, rows=body.rows + rows))

    def _missing_rows(self, features: KernelFeatures, ms: Floats) -> list[FamilyCost]:
        """Fits a row for each family, to those of its kernels that the base table lacks."""
        is_missing = np.isnan(self._base.pricer.price(features, WORK_HEADROOM).ms)
        is_timed = features.has_shape & np.isfinite(ms)
        return [
            fit_few_kernels(features.take(members), ms[members], self._base.body.level.call_ms)
            for members in features.by_family(is_missing & is_timed).values()
        ]

    def _pace(self, log: VisitLog) -> float:
        """Returns how much slower the reference nets are now than in the base's build."""
        tried = log.tried("reference")
        visits = quietest([each for each in tried if each.ms and each.label in self._references])
        if not visits:
            raise log.failure("none of the table's reference nets could be measured")
        then_ms = [self._references[visit.label].latency_ms for visit in visits]
        return float(np.median(latencies(visits) / then_ms))


def _with_exceptions(body: KernelRows, graph: ModelGraph, observed: ObservedNet) -> KernelRows:
    """Returns the body with the exceptions that it takes to fuse a model as its profile shows."""
    for _ in range(_EXCEPTION_PASSES):
        found = _misplaced_nodes(Pricer(body), graph, observed)
        if not found:
            break
        body = replace(body, exceptions=body.exceptions | found)
    return body


def _misplaced_nodes(
    pricer: Pricer, graph: ModelGraph, observed: ObservedNet
) -> dict[str, Placement]:
    """Returns where unfamiliar nodes really ran, by neighbourhood, if the rules say otherwise.

    Mistakes at familiar nodes are left alone, so that other models keep their prices.
    """
    unfamiliar, found = _unfamiliar_nodes(pricer, graph, observed), {}

    def place_as_observed(graph: ModelGraph, index: int, origins: list[TensorOrigin]) -> Placement:
        """Follows the profile, and notes each unfamiliar node that the rules would misplace."""
        placement = observed.nodes[index].placement
        if index in unfamiliar and pricer.rules.place(graph, index, origins) != placement:
            found[neighbourhood_key(graph, graph.nodes[index], origins)] = placement
        return placement

    fuse(graph, place_as_observed)
    return found


def _unfamiliar_nodes(pricer: Pricer, graph: ModelGraph, observed: ObservedNet) -> set[int]:
    """Returns the nodes that have no price or no rule, and those that ran fused with them."""
    kernels, features = pricer.kernels(graph)
    unpriced = {node for index in pricer.price(features).missing for node in kernels[index].nodes}
    ruled_kinds = pricer.rules.by_kind
    unruled = {index for index, node in enumerate(graph.nodes) if node.kind not in ruled_kinds}
    nodes = unpriced | unruled
    return nodes.union(*(group for group in observed.groups if not nodes.isdisjoint(group)))
