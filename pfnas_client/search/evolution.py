"""A vectorised evolution of the whole frontier at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from pfnas_client.search.accuracy import Score
from pfnas_client.search.costs import Cost

_NICHES, _CHILDREN = 160, 2048


class Triplets(NamedTuple):
    nets: Encoded
    cost: Floats
    accuracy: Floats

    def take(self, kept: NDArray[np.intp] | NDArray[np.bool_]) -> "Triplets":
        return Triplets(self.nets[kept], self.cost[kept], self.accuracy[kept])

    def plus(self, other: "Triplets") -> "Triplets":
        return Triplets(
            np.vstack([self.nets, other.nets]),
            np.append(self.cost, other.cost),
            np.append(self.accuracy, other.accuracy),
        )

    def front(self) -> "Triplets":
        """Those that no cheaper net matches, cheapest first."""
        order = np.lexsort((-self.accuracy, self.cost))
        best_before = np.maximum.accumulate(np.append(-np.inf, self.accuracy[order][:-1]))
        return self.take(order[self.accuracy[order] > best_before])


def scored(nets: Encoded, cost: Cost, score: Score) -> Triplets:
    """Nets that have no cost are dropped."""
    costs = cost(nets)
    nets, costs = nets[np.isfinite(costs)], costs[np.isfinite(costs)]
    return Triplets(nets, costs, score(nets))


def evolve(
    start: Triplets, cost: Cost, score: Score, budgets: list[float], generations: int,
    rng: np.random.Generator,
) -> Triplets:  # fmt: skip
    """The front it ends with. The best net of each resolution survives in each band of cost."""
    space = cost.space
    low, high = cost(cost.ends)
    edges = np.sort(np.append(np.geomspace(low, high, _NICHES), budgets))
    front = elite = start
    for _ in range(generations):
        # Resolutions compete only in the end: the best at one budget may start out behind.
        niche = elite.nets[:, -1].astype(int) * (len(edges) + 1) + np.searchsorted(
            edges, elite.cost
        )
        order = np.lexsort((-elite.accuracy, niche))
        elite = elite.take(order[np.unique(niche[order], return_index=True)[1]])

        front = front.front()
        rival = front.accuracy[np.searchsorted(front.cost, elite.cost, "right") - 1]
        behind = rival - elite.accuracy
        chance = np.exp(-behind / (np.median(behind) + 1e-12))
        chance *= np.where(
            (elite.cost > 0.9 * min(budgets)) & (elite.cost < 1.1 * max(budgets)), 1, 0.2
        )
        parents = rng.choice(len(chance), _CHILDREN, p=chance / chance.sum())
        mates = np.clip(parents + rng.normal(0, 12, _CHILDREN).astype(int), 0, len(chance) - 1)
        shape = (_CHILDREN, elite.nets.shape[1])
        crossed = rng.random(shape) < rng.choice([0, 0.5], (_CHILDREN, 1))
        children = np.where(crossed, elite.nets[mates], elite.nets[parents])
        mutated = rng.random(shape) < rng.uniform(1, 4, (_CHILDREN, 1)) / shape[1]
        born = scored(
            np.where(mutated, space.sample_encoded(_CHILDREN, rng), children), cost, score
        )
        elite, front = elite.plus(born), front.plus(born)
    return front.front()
