"""Adaptive switching: picks the accuracy predictor that ranks best in cross-validation."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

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
"""Takes a row of features for each net, and returns a prediction for each."""
Fit = Callable[[Floats, Floats], Predict]

_FOLDS = 5
_MAX_NETS = 500  # Only the latest nets are used, which bounds the time of a round.


class Surrogate(NamedTuple):
    """A fitted predictor of accuracy."""

    name: str
    kendall_tau: float
    """The mean over the folds."""
    predict: Predict


def _fit_gaussian_process(features: Floats, targets: Floats) -> Predict:
    kernel = 0.01 * kernels.DotProduct(10) + 1.0 * kernels.RBF(12)
    model = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None)
    predict: Predict = model.fit(features, targets).predict
    return predict


def _fit_radial_basis(features: Floats, targets: Floats) -> Predict:
    # It has no polynomial tail, because a linear one needs more nets than there are features.
    return RBFInterpolator(features, targets, kernel="cubic", degree=-1, smoothing=1.0)


def _fit_trees(features: Floats, targets: Floats) -> Predict:
    model = ExtraTreesRegressor(30, max_features=0.3, random_state=0)
    predict: Predict = model.fit(features, targets).predict
    return predict


def _fit_perceptron(features: Floats, targets: Floats) -> Predict:
    model = MLPRegressor(
        hidden_layer_sizes=(32,), solver="lbfgs", alpha=0.3, max_iter=60, random_state=0
    )
    predict: Predict = model.fit(features, targets).predict
    return predict


_CANDIDATES: dict[str, Fit] = {
    "gp": _fit_gaussian_process,
    "rbf": _fit_radial_basis,
    "trees": _fit_trees,
    "mlp": _fit_perceptron,
}


def best_surrogate(features: Floats, accuracy: Floats) -> Surrogate:
    """Returns the predictor whose Kendall's tau has the highest mean less standard deviation."""
    features, accuracy = features[-_MAX_NETS:].astype(float), accuracy[-_MAX_NETS:]
    centre, scale = accuracy.mean(), accuracy.std() or 1.0
    targets = (accuracy - centre) / scale
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        taus = {name: _cross_validate(fit, features, targets) for name, fit in _CANDIDATES.items()}
        best = max(taus, key=lambda name: taus[name].mean() - taus[name].std())
        predict = _CANDIDATES[best](features, targets)
    return Surrogate(best, float(taus[best].mean()), lambda rows: centre + scale * predict(rows))


def _cross_validate(fit: Fit, features: Floats, targets: Floats) -> Floats:
    """Returns Kendall's tau on each fold."""
    folds = KFold(min(_FOLDS, len(targets) // 2), shuffle=True, random_state=0)
    taus = []
    for fitted, held_out in folds.split(features):
        predict = fit(features[fitted], targets[fitted])
        taus.append(kendall_tau(predict(features[held_out]), targets[held_out]))
    return np.array(taus)
