"""Fits boosted trees with scikit-learn, and exports them in the form that table files hold.

The library has no public way to read these trees, so the export uses a private attribute. Every
export is therefore compared with the library's own predictions. Should a release of scikit-learn
change that attribute, a build stops with an error, and never stores wrong trees.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sklearn
from sklearn.ensemble import HistGradientBoostingRegressor

from latency_tables.base.arrays import Floats
from latency_tables.errors import MeasurementError
from latency_tables.kernels.features import FEATURES
from latency_tables.kernels.trees import LEAF, MAX_DEPTH, Forest, Trees

_CHECKED_KERNELS = 1000
_TOLERANCE = 1e-6
_LEAF_DECIMALS, _THRESHOLD_DIGITS = 5, 7


class Boosted(NamedTuple):
    """A fit, which predicts `baseline` plus the sum of the trees."""

    baseline: float
    trees: Trees
    fitted: Floats
    """The prediction for each of the kernels that it was fitted to."""


def boost(values: Floats, wanted: Floats, weights: Floats, effort: float = 1.0) -> Boosted:
    """Fits trees that predict `wanted` from rows of a `KernelFeatures.values`.

    The number of trees and their size grow with the square root of the number of kernels. An
    `effort` below one gives fewer trees, which each take a larger step.
    """
    root = len(wanted) ** 0.5
    tree_count = int(effort * np.clip(2.5 * root, 40, 400))
    booster = HistGradientBoostingRegressor(
        max_iter=tree_count,
        learning_rate=min(12 / tree_count, 0.3),
        max_depth=MAX_DEPTH,
        max_leaf_nodes=int(np.clip(root / 6, 6, 48)),
        min_samples_leaf=8,
        l2_regularization=1,
        max_features=0.5,
        early_stopping=False,
        random_state=0,
    )
    booster.fit(values, wanted, sample_weight=weights / weights.mean())
    fitted = booster.predict(values)

    checked = slice(None, None, len(values) // _CHECKED_KERNELS + 1)
    try:
        trees = _export(booster)
        baselines = fitted[checked] - Forest(trees).predict(values[checked])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _unreadable() from error
    if not np.ptp(baselines) < _TOLERANCE:
        raise _unreadable()
    return Boosted(float(baselines.mean()), _rounded(trees), fitted)


def require_readable_trees() -> None:
    """Tries a tiny fit, so that a build can fail before it has spent any time on the device."""
    values = np.random.default_rng(0).random((64, len(FEATURES)))
    boost(values, values.sum(axis=1), np.ones(len(values)), effort=0.1)


def _export(booster: HistGradientBoostingRegressor) -> Trees:
    """Returns the booster's trees, with their numbers exactly as they are."""
    roots: list[int] = []
    splits: list[int] = []
    values: list[float] = []
    used: dict[str, int] = {}
    for (predictor,) in booster._predictors:
        roots.append(len(splits))
        queue = deque([predictor.nodes[0]])
        while queue:
            node = queue.popleft()
            if node["is_leaf"]:
                splits.append(LEAF)
                values.append(float(node["value"]))
            else:
                splits.append(used.setdefault(FEATURES[node["feature_idx"]], len(used)))
                values.append(float(node["num_threshold"]))
                queue += [predictor.nodes[node["left"]], predictor.nodes[node["right"]]]
    return Trees(features=list(used), roots=roots, splits=splits, values=values)


def _rounded(trees: Trees) -> Trees:
    """Returns the trees with fewer digits, which halves the size of a table's file."""
    values = [
        round(value, _LEAF_DECIMALS) if split == LEAF else float(f"{value:.{_THRESHOLD_DIGITS}g}")
        for split, value in zip(trees.splits, trees.values, strict=True)
    ]
    return replace(trees, values=values)


def _unreadable() -> MeasurementError:
    return MeasurementError(
        f"latlab cannot read the trees of scikit-learn {sklearn.__version__}, so it cannot build a "
        "kernel table. Upgrade latlab, or install an earlier scikit-learn"
    )
