"""Runs pymoo's NSGA-II on encoded nets, for a high predicted accuracy and a low phi."""

from typing import Any, NamedTuple

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.config import Config
from pymoo.core.mutation import Mutation
from pymoo.core.problem import Problem
from pymoo.operators.crossover.pntx import TwoPointCrossover
from pymoo.optimize import minimize

from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.cnas.limits import Limits
from pfnas_client.search.triplets import ScoreNets

Config.warnings["not_compiled"] = False  # pymoo would print this warning on stdout.

_CROSSOVER_RATE = 0.9
_MUTATIONS_PER_NET = 2


class Evolved(NamedTuple):
    """The nets that a run of NSGA-II came across."""

    last_population: Encoded
    """These are in the order of their fronts, the best first."""
    all_tried: Encoded


def run_nsga2(
    limits: Limits,
    score: ScoreNets,
    start: Encoded,
    population: int,
    generations: int,
    rng: np.random.Generator,
) -> Evolved:
    """Evolves a population that begins as `start`."""
    problem = _Objectives(limits, score, start.shape[1])
    algorithm = NSGA2(
        population,
        start,
        crossover=TwoPointCrossover(prob=_CROSSOVER_RATE),
        mutation=_Redraw(limits.space, rng),
        eliminate_duplicates=False,
    )
    seed = int(rng.integers(2**31))
    last = minimize(problem, algorithm, ("n_gen", generations), seed=seed, copy_algorithm=False).pop
    order = np.argsort(last.get("rank"), kind="stable")
    return Evolved(last.get("X")[order].astype(np.int16), np.vstack(problem.tried))


class _Objectives(Problem):  # type: ignore[misc]
    """Gives pymoo the two figures to minimise, and remembers every net that it asks about."""

    def __init__(self, limits: Limits, score: ScoreNets, width: int) -> None:
        super().__init__(n_var=width, n_obj=2)
        self._limits, self._score = limits, score
        self.tried: list[Encoded] = []

    def _evaluate(self, rows: Any, out: dict[str, Any], *_: Any, **__: Any) -> None:
        nets = rows.astype(np.int16)
        self.tried.append(nets)
        out["F"] = np.column_stack([-self._score(nets), self._limits.phi(nets)])


class _Redraw(Mutation):  # type: ignore[misc]
    """Mutates a net by drawing a few of its choices anew."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        super().__init__()
        self._space, self._rng = space, rng

    def _do(self, problem: Any, nets: Any, **_: Any) -> Any:
        is_redrawn = self._rng.random(nets.shape) < _MUTATIONS_PER_NET / nets.shape[1]
        return np.where(is_redrawn, self._space.sample_encoded(len(nets), self._rng), nets)
