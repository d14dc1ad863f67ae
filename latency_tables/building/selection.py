"""Which whole nets are worth a visit."""

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Floats
from latency_tables.fitting.model import Fit
from latency_tables.fitting.traits import Traits
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space


def varied(space: Space, count: int, rng: np.random.Generator) -> Encoded:
    """Nets that each lean to options of their own. Random nets all sit near the middle."""
    nets = space.sample_encoded(count, rng)
    for span in space.choices.fields.values():
        leaning = rng.dirichlet(np.ones(space.choices.sizes[span[0]]), count).cumsum(axis=1)
        drawn = rng.random((count, len(span), 1))
        nets[:, span] = (drawn > leaning[:, None, :-1]).sum(axis=2)
    return nets


def most_telling(
    traits: Traits, fit: Fit, candidates: Encoded, cost_s: Floats, count: int
) -> NDArray[np.intp]:
    """Picks, one by one, the net that removes most doubt about all of them per second spent."""
    usage = traits.usage(candidates)
    draws = usage @ fit.draws / (usage @ fit.row_ms)[:, None] / np.sqrt(fit.draws.shape[1])
    draws = draws.astype(np.float32)
    shared = draws @ draws.T
    free = np.ones(len(candidates), dtype=bool)
    picked: list[int] = []
    while len(picked) < min(count, len(candidates)):
        worth = np.einsum("ij,ij->i", shared, shared) / (shared.diagonal() + fit.noise**2) / cost_s
        best = int(np.argmax(np.where(free, worth, -1)))
        picked.append(best)
        free[best] = False
        column = shared[best] / np.sqrt(shared[best, best] + np.float32(fit.noise**2))
        shared -= np.outer(column, column)
    return np.array(picked, dtype=np.intp)
