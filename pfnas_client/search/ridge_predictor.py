"""Predicts the accuracy of any net from the accuracies of some, by ridge regression."""

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.counting import Counter
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from pfnas_client.search.features import one_hot

_PENALTIES = np.logspace(-2, 3, 16)  # Cross-validation chooses among these.


class RidgePredictor:
    """Fits a term for each option, and a quadratic in the logarithms of the net's sizes.

    The sizes are parameters, MACs and resolution. The quadratic captures diminishing returns.
    """

    def __init__(self, space: Space, nets: Encoded, accuracy: Floats) -> None:
        self._space = space.at({*space.resolutions, *nets[:, -1].tolist()})
        self._counter = Counter(lay_out(self._space))
        self._scaler = StandardScaler().fit(self._log_sizes(nets))
        self._ridge = RidgeCV(_PENALTIES).fit(self._features(nets), accuracy)

    def __call__(self, nets: Encoded) -> Floats:
        return np.asarray(self._ridge.predict(self._features(nets)), dtype=float)

    def _log_sizes(self, nets: Encoded) -> Floats:
        params_and_macs = self._counter(nets)[:, :2]
        return np.asarray(np.log(np.column_stack([params_and_macs, nets[:, -1]])))

    def _features(self, nets: Encoded) -> Floats:
        sizes = self._scaler.transform(self._log_sizes(nets))
        quadratic = PolynomialFeatures(include_bias=False).fit_transform(sizes)
        # A second, larger copy of the linear terms makes the ridge penalise them less.
        return np.hstack([one_hot(self._space, nets), 2 * sizes, quadratic])
