"""Decides whether a table still holds, from a few nets that were measured just now."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.fitting.judging import (
    IGNORES_THE_NET,
    explains_nothing,
    ignores_macs,
    mean_error,
)
from latency_tables.protocol.target import Target
from latency_tables.tables.heading import HeldOutNet
from latency_tables.tables.interface import CheckNet, LatencyTable

VISITS = 3

_LEAST_TOLERANCE_PERCENT, _MOST_TOLERANCE_PERCENT = 3.0, 10.0
_TOLERANCE_WITHOUT_INTERVAL = 0.05


@dataclass(frozen=True, kw_only=True)
class Check:
    """The outcome of checking a table. Errors are means, in percent."""

    holds: bool
    problems: list[str]
    """Whole sentences for every reason but its error that the table does not hold."""
    mean_percent: float
    tolerance_percent: float
    shift_percent: float
    """How much slower than the table says the nets are, at the median."""
    mean_percent_without_shift: float
    table: str
    nets: list[HeldOutNet]
    changed: dict[str, tuple[Any, Any]]
    """Each setting that differs from the table's target, as it was and as it is."""


def check_table(
    table: LatencyTable,
    nets: Sequence[CheckNet],
    measured_ms: Floats,
    target: Target,
    tolerance_percent: float | None = None,
) -> Check:
    """Compares the table's prices for its `nets_to_check` with what they took on `target`.

    By default a table may be off by half the width of its own interval, within 3 to 10%.
    """
    if tolerance_percent is None:
        tolerance_percent = _default_tolerance_percent(nets)
    changed = table.target.differences(target) if table.target else {}
    problems = [
        f"This is not the table's target: {name} is {now}, and was {then}."
        for name, (then, now) in changed.items()
    ]
    predicted_ms = np.array([net.prediction.latency_ms for net in nets])
    macs = np.array([net.macs for net in nets], dtype=float)
    was_ignored = table.error is not None and IGNORES_THE_NET in table.error.warnings
    if was_ignored or (
        ignores_macs(macs, measured_ms) and explains_nothing(predicted_ms, measured_ms)
    ):
        problems.append(IGNORES_THE_NET)

    error_percent = mean_error(predicted_ms, measured_ms)
    shift = float(np.median(measured_ms / predicted_ms))
    labels = [net.label for net in nets]
    return Check(
        holds=error_percent <= tolerance_percent and not problems,
        problems=problems,
        mean_percent=error_percent,
        tolerance_percent=tolerance_percent,
        shift_percent=round(100 * (shift - 1), 2),
        mean_percent_without_shift=mean_error(predicted_ms * shift, measured_ms),
        table=nets[0].prediction.table,
        nets=list(map(HeldOutNet, labels, measured_ms.tolist(), predicted_ms.tolist())),
        changed=changed,
    )


def _default_tolerance_percent(nets: Sequence[CheckNet]) -> float:
    """Returns the mean half-width of the table's intervals for these nets, within fixed bounds."""
    half_widths = [
        price.high_ms / price.latency_ms - 1 if price.high_ms else _TOLERANCE_WITHOUT_INTERVAL
        for price in (net.prediction for net in nets)
    ]
    percent = 100 * float(np.mean(half_widths))
    return round(min(max(percent, _LEAST_TOLERANCE_PERCENT), _MOST_TOLERANCE_PERCENT), 1)
