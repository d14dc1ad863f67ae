"""Adds to a kernel table what some models need, and leaves the rest of it as it is."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from latency_tables.building.build import Round
from latency_tables.building.visit_log import VisitLog, by_label, latencies, quietest
from latency_tables.building.work import ModelSubject, NetworkSubject, Work
from latency_tables.errors import MeasurementError
from latency_tables.kernels.costs import WORK_REACH
from latency_tables.kernels.facts import Fate, State, context
from latency_tables.kernels.fusion import Rules, fuse
from latency_tables.kernels.learning import covered_row
from latency_tables.kernels.levelling import shares_ms
from latency_tables.kernels.observing import Observed, observe
from latency_tables.kernels.pricing import Pricer
from latency_tables.models.graph import ModelGraph
from latency_tables.protocol.messages import Upload
from latency_tables.protocol.target import Target
from latency_tables.tables.heading import Heading
from latency_tables.tables.kernel_table import KernelTable

_VISITS_PER_ROUND, _MOST_ROUNDS = 3, 4
_REFERENCE_NETS = 6
_PASSES = 4  # An exception changes the context of the nodes after it, so there are several passes.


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
        if not self._models:
            return self._base
        body, pace = self._base.body, self._pace(log)
        profiles = by_label(log.tried("profile"))
        exceptions, found = dict(body.exceptions), defaultdict(list)
        pricer = Pricer(Rules(body.rules, exceptions), body.rows)
        for label, (_, graph) in self._models.items():
            visits = quietest(profiles[label])
            observed = [observe(graph, visit.kernels) for visit in visits]
            for _ in range(_PASSES):
                exceptions |= _exceptions(pricer, graph, observed[0])
            total_ms = float(np.median(latencies(visits)))
            shares = [shares_ms(each, total_ms, body.level) for each in observed]
            kernels, ms = observed[0].kernels, np.median(shares, axis=0)
            for at in pricer.price(kernels, WORK_REACH).missing:
                if np.isfinite(ms[at] + kernels.features[at, 0]):
                    found[kernels.families[at]].append((kernels.features[at], ms[at] / pace))
        call_ms = body.level["call_ms"]
        rows = [
            covered_row(
                family, np.array([x for x, _ in seen]), np.array([y for _, y in seen]), call_ms
            )
            for family, seen in found.items()
        ]
        source = replace(self._base.source, extends=self._base.id, added=tuple(found))
        # The target is the base's, but perhaps under another device's name.
        heading = replace(self._base.heading, target=self._target, source=source)
        heading = replace(heading, created=Heading(source=source).created)
        return KernelTable.new(heading, replace(body, exceptions=exceptions, rows=body.rows + rows))

    def _pace(self, log: VisitLog) -> float:
        """Returns how much slower the reference nets are now than in the base's build."""
        tried = log.tried("reference")
        visits = quietest([each for each in tried if each.ms and each.label in self._references])
        if not visits:
            raise log.failure("none of the table's reference nets could be measured")
        then_ms = [self._references[visit.label].latency_ms for visit in visits]
        return float(np.median(latencies(visits) / then_ms))


def _exceptions(pricer: Pricer, graph: ModelGraph, seen: Observed) -> dict[str, list[Any]]:
    """Where the rules went wrong around a node that they cannot deal with."""
    kernels, described = pricer.kernels(graph)
    strange = {at for kernel in pricer.price(described).missing for at in kernels[kernel].nodes}
    strange |= {at for at, node in enumerate(graph.nodes) if node.kind not in pricer.rules.by_kind}
    strange |= {at for nodes in seen.members if strange.intersection(nodes) for at in nodes}
    found = {}

    def replay(graph: ModelGraph, at: int, states: list[State]) -> Fate:
        fate = seen.fates[at][2]
        if at in strange and pricer.rules.fate(graph, at, states) != fate:
            found[context(graph, at, states)] = list(fate)
        return fate

    fuse(graph, replay)
    return found
