"""Which nets to evaluate next: NSGA-II on the surrogate, then a choice among what it finds."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.config import Config
from pymoo.core.mutation import Mutation
from pymoo.core.problem import Problem
from pymoo.operators.crossover.pntx import TwoPointCrossover
from pymoo.optimize import minimize

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from pfnas_client.cnas.limits import Limits

Config.warnings["not_compiled"] = False  # it would print on stdout

Score = Callable[[Encoded], Floats]


class _Objectives(Problem):  # type: ignore[misc]
    def __init__(self, limits: Limits, score: Score, width: int) -> None:
        super().__init__(n_var=width, n_obj=2)
        self._limits, self._score = limits, score
        self.seen: list[Encoded] = []

    def _evaluate(self, x: Any, out: dict[str, Any], *_: Any, **__: Any) -> None:
        self.seen.append(nets := x.astype(np.int16))
        out["F"] = np.column_stack([-self._score(nets), self._limits.phi(nets)])


class _Redraw(Mutation):  # type: ignore[misc]
    def __init__(self, limits: Limits, rng: np.random.Generator) -> None:
        super().__init__()
        self._space, self._rng = limits.space, rng

    def _do(self, problem: Any, x: Any, **_: Any) -> Any:
        moved = self._rng.random(x.shape) < 2 / x.shape[1]
        return np.where(moved, self._space.sample_encoded(len(x), self._rng), x)


def nsga2(
    limits: Limits,
    score: Score,
    start: Encoded,
    population: int,
    generations: int,
    rng: np.random.Generator,
) -> tuple[Encoded, Encoded]:
    """The last population, best ranks first, and every net tried on the way."""
    problem = _Objectives(limits, score, start.shape[1])
    algorithm = NSGA2(
        population,
        start,
        crossover=TwoPointCrossover(prob=0.9),
        mutation=_Redraw(limits, rng),
        eliminate_duplicates=False,
    )
    found = minimize(
        problem,
        algorithm,
        ("n_gen", generations),
        seed=int(rng.integers(2**31)),
        copy_algorithm=False,
    )
    order = np.argsort(found.pop.get("rank"), kind="stable")
    return found.pop.get("X")[order].astype(np.int16), np.vstack(problem.seen)


def spread_out(phi: Floats, known_phi: Floats, count: int) -> list[int]:
    """The paper's choice: those that lie farthest along the cost axis from what is known."""
    picked: list[int] = []
    while len(picked) < min(count, len(phi)):
        gaps = np.abs(phi[:, None] - np.append(known_phi, phi[picked])).min(axis=1)
        gaps[picked] = -1
        picked.append(int(gaps.argmax()))
    return picked


def most_promising(
    phi: Floats, predicted: Floats, known_phi: Floats, known: Floats, count: int
) -> list[int]:
    """One by one, the net that would add most to the area under the front."""
    grid = np.linspace(min(phi.min(), known_phi.min()), 1.1 * max(phi.max(), known_phi.max()), 300)
    floor = known.min() - known.std()
    front = np.where(known_phi[:, None] <= grid, known[:, None], floor).max(axis=0)
    curves = np.where(phi[:, None] <= grid, predicted[:, None], -np.inf)
    picked: list[int] = []
    while len(picked) < min(count, len(phi)):
        lead = curves - front
        # Where none is expected to add anything, the one that comes nearest is tried.
        gains = np.maximum(lead, 0).sum(axis=1) + np.minimum(lead.max(axis=1), 0)
        gains[picked] = -np.inf
        picked.append(int(gains.argmax()))
        front = np.maximum(front, curves[picked[-1]])
    return picked
