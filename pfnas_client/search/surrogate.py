"""A quick stand-in for an accuracy that is known only for some nets."""

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.counting import Counter
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from pfnas_client.search.features import one_hot


class Surrogate:
    """A term for each choice, and a curve through the net's sizes for diminishing returns."""

    def __init__(self, space: Space, nets: Encoded, accuracy: Floats) -> None:
        self._space = space.at({*space.resolutions, *nets[:, -1].tolist()})
        self._counts = Counter(lay_out(self._space))
        self._scaler = StandardScaler().fit(self._sizes(nets))
        self._ridge = RidgeCV(np.logspace(-2, 3, 16)).fit(self._features(nets), accuracy)

    def _sizes(self, nets: Encoded) -> Floats:
        return np.asarray(np.log(np.column_stack([self._counts(nets)[:, :2], nets[:, -1]])))

    def _features(self, nets: Encoded) -> Floats:
        sizes = self._scaler.transform(self._sizes(nets))
        curve = PolynomialFeatures(include_bias=False).fit_transform(sizes)
        return np.hstack([one_hot(self._space, nets), 2 * sizes, curve])

    def __call__(self, nets: Encoded) -> Floats:
        return np.asarray(self._ridge.predict(self._features(nets)), dtype=float)
