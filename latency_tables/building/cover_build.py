"""Adds to a kernel table what some models need, and leaves the rest of it as it is."""

from collections import defaultdict
from typing import Any

import numpy as np

from latency_tables.building.block_build import Round, Work
from latency_tables.building.evidence import Timing
from latency_tables.errors import MeasurementError
from latency_tables.kernels.costs import WORK_REACH
from latency_tables.kernels.facts import Fate, State, context
from latency_tables.kernels.fusion import Rules, fuse
from latency_tables.kernels.learning import covered_row
from latency_tables.kernels.levelling import shares_ms
from latency_tables.kernels.observing import Observed, Profile, observe
from latency_tables.models.graph import ModelGraph
from latency_tables.tables.file import make_kernel_table
from latency_tables.tables.kernel_table import KernelTable, Pricer

VISITS = 3
_PASSES = 4  # an exception changes the context of the nodes after it


class Cover:
    """`models` are each an upload, as an agent is told of it, and its graph."""

    def __init__(
        self,
        base: KernelTable,
        target: dict[str, Any],
        models: list[tuple[dict[str, Any], ModelGraph]],
    ) -> None:
        self._base, self._target = base, target
        self._models = {f"cover-{at}": m for at, m in enumerate(models) if base.missing(m[1])}

    def work(self) -> list[Work]:
        """References are visited too, to tell today's pace from that of the build."""
        own = [Work("profile", label, {"model": m}) for label, (m, _) in self._models.items()]
        references = [
            Work("reference", f"again-{at}", {"network": net["network"]})
            for at, net in enumerate(self._base.document["references"])
        ]
        return (own + references[:6]) * VISITS if own else []

    def next_round(self, timings: list[Timing]) -> Round:
        return Round([] if _own(timings) else self.work(), None)

    def table(self, timings: list[Timing], profiles: list[tuple[str, Profile]]) -> KernelTable:
        if not self._models:
            return self._base
        for failed in (timing for timing in _own(timings) if timing.error):
            raise MeasurementError(f"a model to cover could not be measured: {failed.error}")
        document = self._base.document
        then = {f"again-{at}": net["latency_ms"] for at, net in enumerate(document["references"])}
        pace = np.median([t.ms / then[t.label] for t in timings if t.ms and t.label in then] or [1])

        exceptions, found = dict(document["exceptions"]), defaultdict(list)
        pricer = Pricer(Rules(document["rules"], exceptions), document["rows"])
        for label, (_, graph) in self._models.items():
            visits = [observe(graph, profile) for name, profile in profiles if name == label]
            for _ in range(_PASSES):
                exceptions |= _exceptions(pricer, graph, visits[0])
            total_ms = float(np.median([t.ms for t in timings if t.ms and t.label == label]))
            shares = [shares_ms(visit, total_ms, document["level"]) for visit in visits]
            kernels, ms = visits[0].kernels, np.median(shares, axis=0)
            for at in pricer.price(kernels, WORK_REACH).missing:
                if np.isfinite(ms[at] + kernels.features[at, 0]):
                    found[kernels.families[at]].append((kernels.features[at], ms[at] / pace))
        call_ms = document["level"]["call_ms"]
        rows = [
            covered_row(
                family, np.array([x for x, _ in seen]), np.array([y for _, y in seen]), call_ms
            )
            for family, seen in found.items()
        ]
        added = {
            "target": self._target,  # the same, but perhaps for the device's name
            "exceptions": exceptions,
            "rows": document["rows"] + rows,
            "source": document["source"] | {"extends": self._base.id, "added": list(found)},
        }
        return make_kernel_table(document | added)


def _own(timings: list[Timing]) -> list[Timing]:
    """The same job may have built the table first."""
    return [timing for timing in timings if timing.label.startswith(("cover-", "again-"))]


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
