"""A table's error and interval, from nets that played no part in its fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from latency_tables.base.arrays import Floats
from latency_tables.fitting.model import Fit, Visits
from latency_tables.fitting.traits import Traits
from latency_tables.tables.block_table import Spread

_FACTORS = 8
_LATER_WANDER = 1.5  # a pace that wanders ends further from its mean than it was on average
_LISTED_NETS = 200
_ALWAYS_POOR, _POOR_IF_QUIET = 5.0, 2.5  # mean error in percent


@dataclass(frozen=True)
class HeldOut:
    archs: list[str]
    measured_ms: Floats
    predicted_ms: Floats
    doubt: Floats  # the fit's own relative standard deviation for each net
    by_macs_ms: Floats

    def listed(self) -> list[dict[str, Any]]:
        nets = zip(self.archs, self.measured_ms.tolist(), self.predicted_ms.tolist(), strict=True)
        keys = ("arch", "measured_ms", "predicted_ms")
        return [dict(zip(keys, net, strict=True)) for net in nets][:_LISTED_NETS]


def mean_error(predicted: Floats, measured: Floats) -> float:
    """In percent."""
    return round(float(np.mean(np.abs(predicted / measured - 1))) * 100, 3)


def kendall_tau(a: Floats, b: Floats) -> float:
    # scipy.stats has this, and takes a second of the build's minute to import.
    first, second = (np.sign(np.subtract.outer(v[:1000], v[:1000])) for v in (a, b))
    pairs = np.sqrt(np.abs(first).sum() * np.abs(second).sum())
    return round(float((first * second).sum() / max(pairs, 1)), 4)


def macs_line(traits: Traits, visits: Visits) -> Floats:
    """The baseline that needs no table: milliseconds per row from a line through MACs."""
    columns = np.column_stack([traits.macs / traits.macs.max(), traits.first])
    design = visits.usage @ columns / visits.ms[:, None]
    line: Floats = columns @ np.linalg.lstsq(design, np.ones(len(design)), rcond=None)[0]
    return line


def summary(
    held: HeldOut, method: str, poor_percent: float = _POOR_IF_QUIET, /, **more: float | None
) -> dict[str, Any]:
    """`more` may hold `drift_corrected_percent` and `noise_percent`, where those are known."""
    misses = np.abs(held.predicted_ms / held.measured_ms - 1)
    error = mean_error(held.predicted_ms, held.measured_ms)
    steady, noise = more.get("drift_corrected_percent") or error, more.get("noise_percent")
    if noise is not None and steady <= 1.5 * noise:
        verdict = "noisy" if error > _ALWAYS_POOR else "good"
    else:
        verdict = "poor" if steady > (_ALWAYS_POOR if noise is None else poor_percent) else "good"
    return {
        "method": method,
        "nets": len(misses),
        "verdict": verdict,
        "mean_percent": error,
        "within_5_percent": round(float(np.mean(misses <= 0.05)) * 100, 1),
        "kendall_tau": kendall_tau(held.predicted_ms, held.measured_ms),
        "macs_fit_percent": mean_error(held.by_macs_ms, held.measured_ms),
    } | more


def interval(held: HeldOut, wander: float = 0.0) -> tuple[float, float]:
    """The relative deviation that all nets have, and how many deviations hold 95% of them.

    `wander` is the spread of the device's pace during the build, if that was measured.
    """
    misses = np.log(held.measured_ms / held.predicted_ms)
    count = len(misses)
    # With many nets the quantile below sets the reach, so outliers need not inflate this.
    typical = np.minimum(misses**2, np.quantile(misses**2, 0.95 if count >= 100 else 1))
    rest = max(typical.mean() - np.mean(held.doubt**2), typical.mean() / 4, 1e-8)
    scores = np.abs(misses) / np.sqrt(held.doubt**2 + rest)
    if count >= 100:
        reach = float(np.quantile(scores, min(1, 0.955 * (count + 1) / count)))
    else:
        reach = float(special.stdtrit(count - 1, 0.975) * max(np.sqrt(np.mean(scores**2)), 0.8))
    return float(np.sqrt(rest + (_LATER_WANDER * wander) ** 2)), reach


def calibrated(traits: Traits, fit: Fit, held: HeldOut, wander: float = 0.0) -> Spread:
    # A few factors carry what rows' errors share; the remainder is treated as independent.
    draws = fit.draws / np.sqrt(fit.draws.shape[1])
    totals = traits.typical @ draws / (traits.typical @ fit.row_ms)[:, None]
    axes = np.linalg.eigh(totals.T @ totals)[1][:, -_FACTORS:]
    shared = draws @ axes
    remainder = draws - shared @ axes.T
    own = (remainder**2).sum(axis=1)
    in_nets = ((traits.typical @ remainder) ** 2).sum(axis=1).mean()
    own *= in_nets / max(float(traits.frequency @ own), 1e-300)
    relative, reach = interval(held, wander)
    return Spread(relative, np.sqrt(own), shared, reach)
