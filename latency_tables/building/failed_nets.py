"""Works out what the nets that failed during a build say about other nets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latency_tables.base.arrays import Flags, Floats
from latency_tables.errors import excerpt
from latency_tables.network.graph import Counts
from latency_tables.tables.heading import SizeLimit, SizeMeasure

_LEAST_FAILING_SHARE = 0.6  # At least this share of the nets above a limit have failed.


@dataclass(frozen=True)
class Failures:
    """The whole nets that failed every time that they were tried."""

    nets: int = 0
    tried: int = 0
    size_limits: tuple[SizeLimit, ...] = ()
    unexplained: frozenset[str] = frozenset()
    """The labels of those that the table would still price."""

    def warning(self, first_error: str | None) -> str:
        """Returns sentences that tell the user what failed, and what follows for the table."""
        sentences = [f"{self.nets} of {self.tried} whole nets failed, and are in no error figure."]
        sentences += [
            f"Nets with over {limit.largest:,} {limit.measure} get no price."
            for limit in self.size_limits
        ]
        if self.unexplained:
            count = len(self.unexplained)
            sentences.append(f"Nothing sets {count} of them apart from the nets that ran.")
        return " ".join([*sentences, f"The first failure: {excerpt(first_error, 300)}"])


def explain_failures(
    counts: Mapping[str, Counts],
    failed_labels: set[str],
    unpriced_labels: set[str],
    measures: Sequence[SizeMeasure],
) -> Failures:
    """Looks for sizes above which nets fail, as they do when a device runs out of memory.

    `counts` has every whole net that was tried, by label. `unpriced_labels` are those that the
    table refuses already, because of a block or a kernel that it has no price for.
    """
    labels = [label for label in counts if label not in unpriced_labels]
    failed = np.array([label in failed_labels for label in labels], dtype=bool)
    sizes = {
        measure: np.array([getattr(counts[label], measure) for label in labels], dtype=float)
        for measure in measures
    }
    limits: list[SizeLimit] = []
    priced = np.ones(len(labels), dtype=bool)
    while sizes and (failed & priced).any():
        largest = {
            name: _largest_safe(size[priced], failed[priced]) for name, size in sizes.items()
        }
        refused = {name: priced & (sizes[name] > largest[name]) for name in sizes}
        # The best measure refuses the most nets that failed, and the fewest that ran.
        best = max(sizes, key=lambda name: np.where(failed, 2, -1) @ refused[name])
        if not refused[best].any():
            break
        limits.append(SizeLimit(best, int(largest[best])))
        priced &= ~refused[best]
        del sizes[best]
    unexplained = frozenset(labels[at] for at in np.flatnonzero(failed & priced))
    return Failures(len(failed_labels), len(counts), tuple(limits), unexplained)


def _largest_safe(sizes: Floats, failed: Flags) -> float:
    """Returns the size of the largest net that ran below those that mostly fail, or infinity."""
    order = np.argsort(-sizes, kind="stable")
    failing_share = failed[order].cumsum() / np.arange(1, len(order) + 1)
    in_failing_range = np.flatnonzero(failed[order] & (failing_share >= _LEAST_FAILING_SHARE))
    if not len(in_failing_range):
        return np.inf
    smallest_failure = sizes[order[in_failing_range[-1]]]
    safe = sizes[~failed & (sizes < smallest_failure)]
    return float(safe.max()) if len(safe) else np.inf
