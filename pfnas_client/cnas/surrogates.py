"""Adaptive switching: each round, the accuracy predictor that ranks best in cross-validation."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.interpolate import RBFInterpolator
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPRegressor

from latency_tables.base.arrays import Floats
from latency_tables.fitting.judging import kendall_tau

Predict = Callable[[Floats], Floats]

_FOLDS = 5
_MAX_POINTS = 500  # the latest; keeps a round's time bounded


def _rbf(x: Floats, y: Floats) -> Predict:
    # A linear tail would need more nets than there are features.
    return RBFInterpolator(x, y, kernel="cubic", degree=-1, smoothing=1.0)


def _learner(make: Callable[[], Any]) -> Callable[[Floats, Floats], Predict]:
    return lambda x, y: make().fit(x, y).predict


_KERNEL = 0.01 * kernels.DotProduct(10) + 1.0 * kernels.RBF(12)
SURROGATES: dict[str, Callable[[Floats, Floats], Predict]] = {
    "gp": _learner(lambda: GaussianProcessRegressor(_KERNEL, alpha=0.01, optimizer=None)),
    "rbf": _rbf,
    "trees": _learner(lambda: ExtraTreesRegressor(30, max_features=0.3, random_state=0)),
    "mlp": _learner(
        lambda: MLPRegressor(
            hidden_layer_sizes=(32,), solver="lbfgs", alpha=0.3, max_iter=60, random_state=0
        )
    ),
}


def best_surrogate(x: Floats, y: Floats) -> tuple[str, float, Predict]:
    """Its name, its mean Kendall's tau, and itself. The score is the mean less the spread."""
    x, y = x[-_MAX_POINTS:].astype(float), y[-_MAX_POINTS:]
    centre, scale = y.mean(), y.std() or 1.0
    y = (y - centre) / scale
    folds = list(KFold(min(_FOLDS, len(y) // 2), shuffle=True, random_state=0).split(x))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        taus = {
            name: np.array(
                [kendall_tau(fit(x[rest], y[rest])(x[held]), y[held]) for rest, held in folds]
            )
            for name, fit in SURROGATES.items()
        }
        name = max(taus, key=lambda each: taus[each].mean() - taus[each].std())
        predict = SURROGATES[name](x, y)
    return name, float(taus[name].mean()), lambda features: centre + scale * predict(features)
