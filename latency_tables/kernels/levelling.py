"""From kernels' own timings, under a profiler or alone, to their shares of an undisturbed run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.kernels.costs import OFFSET_MS
from latency_tables.kernels.features import READS, REUSE, WEIGHTS, WRITES
from latency_tables.kernels.observing import Observed

_KNOTS = np.log([2e5, 2e6, 8e6, 3e7])  # sizes of a model, in weights
_CACHED_WEIGHTS = 2e5  # about what stays in a core's own cache while a kernel is timed alone
_FAMILY_SD, _TERM_SD, _NOISE = 0.1, 0.1, 0.03

Level = dict[str, Any]  # `factors` by family, and the sizes of the `terms`


def _terms(features: Floats) -> Floats:
    """A profiler adds to each call, and a kernel timed alone finds its weights in the cache."""
    size, weights = np.log(np.maximum(features[:, REUSE.start], 1)), features[:, WEIGHTS]
    tents = [np.interp(size, _KNOTS, row) for row in np.eye(len(_KNOTS))]
    cold = [tent * w for w in (weights, np.minimum(weights, _CACHED_WEIGHTS)) for tent in tents]
    terms = np.column_stack([features[:, 0], features[:, READS] + features[:, WRITES], *cold])
    return np.asarray(np.nan_to_num(terms))


def fit_level(nets: Sequence[Observed], total_ms: Floats) -> Level:
    names = sorted({family for net in nets for family in net.kernels.families})
    column = {name: at for at, name in enumerate(names)}
    families = np.array(
        [
            np.bincount(
                [column[f] for f in net.kernels.families], np.nan_to_num(net.ms), len(names)
            )
            for net in nets
        ]
    )
    terms, own = (
        np.array([_terms(net.kernels.features).sum(axis=0) for net in nets]),
        families.sum(1),
    )
    # Each term may be a tenth of a net that has much of it.
    much = np.quantile(terms / total_ms[:, None], 0.9, axis=0)
    sizes = np.divide(_TERM_SD, much, np.zeros_like(much), where=much > 0)
    design = np.column_stack([own, families * _FAMILY_SD, terms * sizes]) / total_ms[:, None]
    y, weight = 1 - own / total_ms, np.ones(len(nets))
    for _ in range(8):
        weighted = design.T * weight / _NOISE**2
        found = np.linalg.solve(weighted @ design + np.eye(design.shape[1]), weighted @ y)
        miss = np.abs(y - design @ found)
        weight = 1 / (1 + (miss / (3 * max(np.median(miss), 0.005))) ** 2)
    factors = np.maximum(1 + found[0] + _FAMILY_SD * found[1 : len(names) + 1], 0.1)
    return {
        "factors": dict(zip(names, factors.round(4).tolist(), strict=True)),
        "terms": (found[-len(sizes) :] * sizes).tolist(),
    }


def shares_ms(net: Observed, total_ms: float, level: Level) -> Floats:
    """They add up to the total. A tiny one may be a little below zero, as its timing is coarse."""
    factors = [level["factors"].get(family, 1) for family in net.kernels.families]
    ms = net.ms * factors + _terms(net.kernels.features) @ level["terms"]
    ms = np.maximum(ms, 0.2 * net.ms - OFFSET_MS / 2)
    scaled = ms * total_ms / max(np.nansum(ms), 1e-9)
    return np.asarray(np.maximum(scaled, -OFFSET_MS / 2))
