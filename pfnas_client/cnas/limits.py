"""Hard limits on a net's figures, and the objective phi that weighs them.

phi = sum of weight * (figure + PENALTY * max(0, figure - limit))
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Flags, Floats
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from latency_tables.tables.interface import LatencyTable
from pfnas_client.search.costs import CostFunction

PENALTY = 1e10
UNPRICED = 1e15
"""The figure of a net that a table refuses. It is finite, so that phi still orders such nets."""

# The first three are the authors' weights, for counts in millions. The others are for a figure's
# share of its limit.
_DEFAULT_WEIGHTS = {
    "params": 1.0,
    "macs": 1 / 40,
    "activations": 1.0,
    "memory": 1.0,
    "latency": 1.0,
}
_TINY = 1e-9  # This keeps a limit of zero from being a divisor.

_WALKERS, _WALK_STEPS = 1024, 150
_WALK_RATES = [0.04, 0.15, 1]  # A step redraws one of these shares of a net's choices.
_DESCENT_STEPS, _DESCENT_CANDIDATES, _DESCENT_RATE = 200, 256, 0.06


class Constraint(NamedTuple):
    """One figure of a net, with its limit and its weight in phi."""

    name: str
    cost: CostFunction
    limit: float
    """This is infinite for a count that has no limit."""
    weight: float
    """The weight of one unit of the cost."""


class Limits:
    """The limits that a net of the space must meet. Limits that none meets raise an InputError.

    `macs` are counted as the CNAS paper counts them. Each entry of `latency` is a table and a limit
    in milliseconds, which applies to the top of the table's interval.
    """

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
        weight_of = _with_defaults(weights or {})

        def count(name: str, kind: str, limit: float | None) -> Constraint:
            cost = CostFunction(space, None, kind)
            return Constraint(name, cost, np.inf if limit is None else limit, weight_of[name] / 1e6)

        def share(name: str, cost: CostFunction, limit: float) -> Constraint:
            return Constraint(name, cost, limit, weight_of[cost.kind] / max(limit, _TINY))

        self.constraints = [
            count("params", "params", params),
            count("macs", "cnas_macs", macs),
            count("activations", "activations", activations),
        ]
        """The three counts come first, whether they are limited or not."""
        if memory_mb is not None:
            self.constraints.append(share("memory", CostFunction(space, None, "memory"), memory_mb))
        for table, limit_ms in latency:
            if not limit_ms < UNPRICED:
                raise InputError(f"a limit on latency is a number of ms, and not {limit_ms:g}")
            cost = CostFunction(space, table.on(space))
            self.constraints.append(share(f"latency in table {table.id}", cost, limit_ms))
        self.tables = [each.cost.table for each in self.constraints if each.cost.table]
        self._limits = np.array([each.limit for each in self.constraints], dtype=float)
        self._weights = np.array([each.weight for each in self.constraints])
        self._feasible_net = self._find_feasible_net()

    def values(self, nets: Encoded) -> Floats:
        """Returns a row of figures for each net, with a column for each constraint."""
        return np.minimum(np.column_stack([each.cost(nets) for each in self.constraints]), UNPRICED)

    def feasible(self, nets: Encoded) -> Flags:
        """Flags the nets that meet every limit."""
        return np.asarray((self.values(nets) <= self._limits).all(axis=1))

    def phi(self, nets: Encoded) -> Floats:
        """Returns the objective of each net. Lower is better."""
        values = self.values(nets)
        excess = np.maximum(0, values - self._limits)
        # A figure that has no weight still has its limit.
        penalties = np.where(self._weights > 0, self._weights, 1 / np.maximum(self._limits, _TINY))
        return np.asarray(values @ self._weights + PENALTY * excess @ penalties)

    def sample(self, rng: np.random.Generator) -> Encoded:
        """Returns a small feasible net, and many more from random walks that stay feasible."""
        nets = np.tile(self._feasible_net, (_WALKERS, 1))
        for _ in range(_WALK_STEPS):
            is_redrawn = rng.random(nets.shape) < rng.choice(_WALK_RATES, (_WALKERS, 1))
            moved = np.where(is_redrawn, self.space.sample_encoded(_WALKERS, rng), nets)
            nets = np.where(self.feasible(moved)[:, None], moved, nets)
        return np.vstack([self._feasible_net, nets])

    def _find_feasible_net(self) -> Encoded:
        """Returns one feasible net, by a random descent on phi from each figure's cheapest net."""
        limited = [each for each in self.constraints if each.limit != np.inf]
        for name, cost, limit, _ in limited:
            if not cost.lowest <= limit:
                raise InputError(
                    f"no net meets the limit of {limit:,.10g} on {name}: the smallest possible "
                    f"value in {self.space.name} is {cost.lowest:,.10g} {cost.unit}"
                )
        rng = np.random.default_rng(0)
        nets = np.array([each.cost.extremes[0] for each in limited or self.constraints[:1]])
        for _ in range(_DESCENT_STEPS):
            best: Encoded = nets[[self.phi(nets).argmin()]]
            if self.feasible(best)[0]:
                return best
            is_redrawn = rng.random((_DESCENT_CANDIDATES, nets.shape[1])) < _DESCENT_RATE
            redrawn = self.space.sample_encoded(_DESCENT_CANDIDATES, rng)
            nets = np.vstack([best, np.where(is_redrawn, redrawn, best)])
        figures = zip(self.constraints, self.values(best)[0], strict=True)
        broken = [constraint.name for constraint, value in figures if value > constraint.limit]
        raise InputError(
            "each limit can be met, but no net was found that meets them together; "
            f"the nearest breaks {listing(broken)}"
        )


def _with_defaults(weights: Mapping[str, float]) -> dict[str, float]:
    for name, weight in weights.items():
        if name not in _DEFAULT_WEIGHTS or not 0 <= weight < np.inf:
            raise InputError(
                f"{excerpt(name)}={weight}: weights are 0 or more, for {listing(_DEFAULT_WEIGHTS)}"
            )
    return _DEFAULT_WEIGHTS | dict(weights)
