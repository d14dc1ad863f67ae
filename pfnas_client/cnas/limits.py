"""Technological constraints, and the weighted, penalised objective Φ."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from latency_tables.tables.interface import LatencyTable
from pfnas_client.search.costs import Cost

PENALTY = 1e10
_WALKERS = 1024


class Figure(NamedTuple):
    name: str
    cost: Cost
    limit: float  # infinite where there is none
    weight: float  # in Φ, for one unit of the cost


class Limits:
    """`macs` are CNAS's. Each `latency` is a table and its limit, on the top of the interval."""

    def __init__(
        self,
        space: Space,
        params: float | None = None,
        macs: float | None = None,
        activations: float | None = None,
        memory_mb: float | None = None,
        latency: Iterable[tuple[LatencyTable, float]] = (),
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.space = space
        # The authors weigh millions by 1, 1/40 and 1. The rest count as shares of their limits.
        chosen = {"params": 1.0, "macs": 1 / 40, "activations": 1.0, "memory": 1.0, "latency": 1.0}
        for name, weight in (weights or {}).items():
            if name not in chosen or not 0 <= weight < np.inf:
                raise InputError(
                    f"{excerpt(name)}={weight}: weights are 0 or more, for {listing(chosen)}"
                )
            chosen[name] = weight
        counted = [
            ("params", "params", params),
            ("macs", "cnas_macs", macs),
            ("activations", "activations", activations),
        ]
        self.figures = [
            Figure(
                name,
                Cost(space, None, kind),
                np.inf if limit is None else limit,
                chosen[name] / 1e6,
            )
            for name, kind, limit in counted
        ]
        others = (
            []
            if memory_mb is None
            else [("memory", "memory", Cost(space, None, "memory"), memory_mb)]
        )
        for table, limit in latency:
            cost = Cost(space, table.on(space))
            others.append(("latency", f"latency in table {table.id}", cost, limit))
        self.figures += [
            Figure(name, cost, limit, chosen[kind] / max(limit, 1e-9))
            for kind, name, cost, limit in others
        ]
        self.tables = [figure.cost.table for figure in self.figures if figure.cost.table]
        self._limits = np.array([figure.limit for figure in self.figures], dtype=float)
        self._weights = np.array([figure.weight for figure in self.figures])
        self._anchor = self._one_that_fits()

    def values(self, nets: Encoded) -> Floats:
        return np.minimum(np.column_stack([figure.cost(nets) for figure in self.figures]), 1e15)

    def feasible(self, nets: Encoded) -> NDArray[np.bool_]:
        return np.asarray((self.values(nets) <= self._limits).all(axis=1))

    def phi(self, nets: Encoded) -> Floats:
        values = self.values(nets)
        over = np.maximum(0, values - self._limits)
        # A figure that has no weight still has its limit.
        penalties = np.where(self._weights > 0, self._weights, 1 / np.maximum(self._limits, 1e-9))
        return np.asarray(values @ self._weights + PENALTY * over @ penalties)

    def sample(self, rng: np.random.Generator) -> Encoded:
        """Many feasible nets, from random walks that never leave the limits."""
        nets = np.tile(self._anchor, (_WALKERS, 1))
        for _ in range(150):
            moved = rng.random(nets.shape) < rng.choice([0.04, 0.15, 1], (_WALKERS, 1))
            tried = np.where(moved, self.space.sample_encoded(_WALKERS, rng), nets)
            nets = np.where(self.feasible(tried)[:, None], tried, nets)
        return np.vstack([self._anchor, nets])

    def _one_that_fits(self) -> Encoded:
        limited = [figure for figure in self.figures if figure.limit != np.inf] or self.figures[:1]
        for name, cost, limit, _ in limited:
            if not (least := float(cost(cost.ends)[0])) <= limit:
                raise InputError(
                    f"no net meets the limit of {limit:,.10g} on {name}: the smallest possible "
                    f"value in {self.space.name} is {least:,.10g} {cost.unit}"
                )
        rng = np.random.default_rng(0)
        nets = np.array([figure.cost.ends[0] for figure in limited])
        for _ in range(200):
            best: Encoded = nets[[self.phi(nets).argmin()]]
            if self.feasible(best)[0]:
                return best
            moved = rng.random((256, nets.shape[1])) < 0.06
            nets = np.vstack([best, np.where(moved, self.space.sample_encoded(256, rng), best)])
        broken = [
            f
            for f, value in zip(self.figures, self.values(best)[0], strict=True)
            if value > f.limit
        ]
        raise InputError(
            f"each limit can be met, but no net was found that meets them together; "
            f"the nearest breaks {listing(figure.name for figure in broken)}"
        )
