"""Turns encoded nets into the inputs of a learned model.

A net is a row of decisions: one for each of the space's variables, and last its resolution.
"""

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Flags, Indices
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space


def decisions(space: Space, nets: Encoded) -> Indices:
    """Returns the index of the option that each net takes at each decision."""
    return np.column_stack([nets[:, :-1], np.searchsorted(space.resolutions, nets[:, -1])])


def decision_sizes(space: Space) -> Indices:
    """Returns the number of options of each decision."""
    return np.append(space.choices.sizes, len(space.resolutions)).astype(np.intp)


def effective_decisions(space: Space, nets: Encoded) -> Flags:
    """Flags the decisions that affect each net. The kernel of a skipped block does not."""
    return np.column_stack([space.choices.active(nets[:, :-1]), np.ones(len(nets), bool)])


def one_hot(space: Space, nets: Encoded) -> NDArray[np.float32]:
    """Returns a column for each option of each decision. A decision with no effect is all zeros."""
    sizes = decision_sizes(space)
    features = np.zeros((len(nets), sizes.sum()), np.float32)
    columns = decisions(space, nets) + sizes.cumsum() - sizes
    np.put_along_axis(features, columns, effective_decisions(space, nets), axis=1)
    return features
