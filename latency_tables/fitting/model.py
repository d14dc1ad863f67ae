"""Fits the rows to whole nets.

A few non-negative terms give each row its expected cost. Rows may then depart from it, alone or
with their kin, by as much as the timings give evidence for. Drift is fitted at the same time.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from latency_tables.base.arrays import Floats
from latency_tables.fitting import gaussian
from latency_tables.fitting.drift import Drift
from latency_tables.fitting.traits import Matrix, Traits

# Usual sizes, as fractions of latency: terms, kernels, four kinds of kin, four of drift, noise.
_USUAL = np.array([0.05, 0.03, 0.02, 0.02, 0.02, 0.03, 0.005, 0.01, 0.005, 0.01, 0.01])
_EVIDENCE_VISITS = 600
_TAILS = 4  # degrees of freedom of the Student's t that discounts outliers
_FLOOR = 0.02  # no row goes below this share of its expected cost: a search would think it free
_DRAWS = 192
_LEVEL_VISITS = 1000  # in a long record, the latest visits set the level


@dataclass(frozen=True)
class Visits:
    """Timings of whole nets, in the order they were taken."""

    usage: Matrix  # visits x rows
    ms: Floats
    trust: Floats  # 1, or less for a visit known to be disturbed
    sitting: NDArray[np.intp]  # rises at each long pause

    def __getitem__(self, kept: NDArray[np.intp]) -> "Visits":
        return Visits(self.usage[kept], self.ms[kept], self.trust[kept], self.sitting[kept])


@dataclass(frozen=True)
class Fit:
    row_ms: Floats
    draws: Floats  # rows x draws: errors of `row_ms` that the timings leave possible
    pace: Floats  # per visit: how much slower than usual the device then was
    weight: Floats  # per visit: 1, or less for an outlier
    scales: Floats

    @property
    def noise(self) -> float:
        return float(self.scales[-1])


def fit_terms(columns: Floats, ms: Floats, trust: Floats) -> tuple[Floats, Floats]:
    """Non-negative least squares on relative error. Also each visit's weight, low for outliers."""
    norms = np.maximum(columns.mean(axis=0), 1e-300)
    weight, expected = trust, np.full_like(ms, np.median(ms))
    for step in range(12):
        root = np.sqrt(weight) / expected
        found = optimize.nnls(columns / norms * root[:, None], ms * root, maxiter=1000)[0] / norms
        expected = np.maximum(columns @ found, ms.min() / 2)
        miss = np.abs(np.log(ms / expected))
        # Huber's weights come first: they find the bulk, even if one outlier has bent the start.
        ratio = 3 * max(float(np.median(miss)), 0.01) / np.maximum(miss, 1e-12)
        weight = trust * np.minimum(1, ratio) ** (1 if step < 8 else 3)
    return found, weight


def fit_rows(
    traits: Traits,
    visits: Visits,
    lone_ms: Floats | None = None,
    drifts: bool = True,
    scales: Floats | None = None,
) -> Fit:
    """`lone_ms` are timings of each row alone. Given `scales`, it does not search for them."""
    usage, ms, rows = visits.usage, visits.ms, len(traits.terms)
    terms = traits.terms if lone_ms is None else np.column_stack([traits.terms, lone_ms])
    coefficients, weight = fit_terms(usage @ terms, ms, visits.trust)
    # Each term, scaled to take a typical net's whole latency.
    typical_ms = float(traits.frequency @ terms @ coefficients)
    shares = typical_ms * terms / np.maximum(traits.frequency @ terms, 1e-300)
    # Even a block that the terms price at nothing has some cost, and may depart from it.
    least = 0.05 * (shares[:, :5].mean(axis=1) if lone_ms is None else shares[:, -1])
    row_ms = expected = np.maximum(terms @ coefficients, least)
    floor, pinned = _FLOOR * expected, np.zeros(rows, dtype=bool)
    common = [Matrix(np.column_stack([shares, expected])), typical_ms * traits.kernel_shares]

    drift, rng = Drift(visits.sitting), np.random.default_rng(0)
    searching, scales = scales is None, _USUAL if scales is None else scales
    for step in range(8):
        predicted = usage @ np.maximum(row_ms, floor)
        relative = _scaled(usage, 1 / predicted)
        # Misses are taken in logs, linearised at the last step, so that no outlier is huge.
        y = np.log(ms / predicted) + 1 - usage @ expected / predicted
        curves = [drifts * curve for curve in drift.curves(relative @ traits.params)]
        if step < 2:  # departures are in proportion to a row's size, which the first step learns
            size = np.maximum(row_ms, least)
            families = common + [_scaled(kin, size) for kin in traits.kin.values()]
            if searching:
                some = np.sort(rng.permutation(len(ms))[:_EVIDENCE_VISITS])
                features = [(relative[some] @ family).toarray() for family in families]
                features += [curve[some] @ walk for curve in curves for walk in drift.walks]
                known, noise = drift.offsets[some].toarray(), weight[some] ** -0.5
                scales = gaussian.likeliest_scales(features, known, noise, y[some], _USUAL, scales)
            prior = _prior(families, drift, scales)

        design = Matrix(sparse.hstack([relative, *curves, drift.offsets]))
        sharpness = np.sqrt(weight) / scales[-1]
        # A row that fell below its floor is held there, as if by a very sharp observation.
        pins = _scaled(Matrix(sparse.eye_array(rows, design.shape[1])), 1 / floor)[pinned]
        whitened = Matrix(sparse.vstack([_scaled(design, sharpness), pins]))
        solve = prior.gain(whitened)
        found = solve(np.append(y * sharpness, (1 - expected / floor)[pinned]))
        row_ms = expected + found[:rows]
        miss = (y - design @ found) / scales[-1]
        weight = visits.trust * np.minimum(1, (_TAILS + 2) / (_TAILS + visits.trust * miss**2))
        too_low = (row_ms < floor) & ~pinned
        if step >= 2 and not too_low.any():
            break
        pinned |= too_low & (step >= 1)

    row_ms, level = np.maximum(row_ms, floor), 1.0
    if drift.current.sum() >= 100:  # latency is a median over visits, and delays are one-sided
        level = float(np.median((ms / (usage @ row_ms))[drift.current][-_LEVEL_VISITS:]))
    possible = prior.root @ rng.standard_normal((prior.root.shape[1], _DRAWS))
    seen = whitened @ possible + rng.standard_normal((whitened.shape[0], _DRAWS))
    draws = (possible - solve(seen))[:rows]
    return Fit(row_ms * level, draws, drift.pace(found[rows:]) / level, weight, scales)


def _scaled(matrix: Matrix, factors: Floats) -> Matrix:
    return Matrix(sparse.diags_array(factors) @ matrix)


def _prior(families: list[Matrix], drift: Drift, scales: Floats) -> gaussian.Prior:
    """Over the rows, the knots of both drift curves, and the earlier sittings' offsets."""
    roots = [sparse.hstack([s * family for s, family in zip(scales, families, strict=False)])]
    jitter, wander = drift.walks
    pairs = scales[len(families) : -1].reshape(2, 2)
    roots += [Matrix(np.hstack([quick * jitter, slow * wander])) for quick, slow in pairs]
    offsets = sparse.eye_array(drift.offsets.shape[1])
    return gaussian.Prior(Matrix(sparse.block_diag([*roots, offsets])))
