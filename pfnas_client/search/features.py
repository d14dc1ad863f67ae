"""Archs as the inputs of a learned model."""

import numpy as np
from numpy.typing import NDArray

from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space


def decisions(space: Space, nets: Encoded) -> NDArray[np.intp]:
    """Each choice's index, and last the resolution's among the space's."""
    return np.column_stack([nets[:, :-1], np.searchsorted(space.resolutions, nets[:, -1])])


def decision_sizes(space: Space) -> NDArray[np.intp]:
    return np.append(space.choices.sizes, len(space.resolutions)).astype(np.intp)


def effective(space: Space, nets: Encoded) -> NDArray[np.bool_]:
    """Which decisions have an effect."""
    return np.column_stack([space.choices.active(nets[:, :-1]), np.ones(len(nets), bool)])


def one_hot(space: Space, nets: Encoded) -> NDArray[np.float32]:
    """A choice that has no effect is all zeros."""
    sizes = decision_sizes(space)
    features = np.zeros((len(nets), sizes.sum()), np.float32)
    columns = decisions(space, nets) + sizes.cumsum() - sizes
    np.put_along_axis(features, columns, effective(space, nets), axis=1)
    return features
