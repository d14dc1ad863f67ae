"""Chooses the nets to evaluate next.

A search begins with a sample. Each later round fits a surrogate to the scores so far, runs NSGA-II
on it, and picks a few of the nets that NSGA-II finds.
"""

import time

import numpy as np
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from pfnas_client.cnas.history import History, Round
from pfnas_client.cnas.nsga2 import run_nsga2
from pfnas_client.cnas.surrogates import Surrogate, best_surrogate
from pfnas_client.search.features import one_hot
from pfnas_client.search.triplets import ScoreNets

NETS_PER_ROUND = 8

_MIN_SCORED = 6  # A surrogate needs this many scores.
_COUNTS = slice(3)  # These columns of `Limits.values` are parameters, MACs and activations.
_MIN_LOG_SPREAD = 0.02  # This keeps a count that hardly varies from being magnified.
_GRID_POINTS = 300

_FIRST_SAMPLE, _POPULATION, _GENERATIONS, _MAX_STARTING_NETS = 24, 100, 50, 400
_PAPER_FIRST_SAMPLE, _PAPER_POPULATION, _PAPER_GENERATIONS = 100, 40, 20


def propose(
    history: History, method: str, total: int, rng: np.random.Generator
) -> tuple[list[str], Round]:
    """Returns the archs of the next round, and its record. There are none if none is left to try.

    `total` is the number of evaluations that the whole search may make.
    """
    began = time.perf_counter()
    proposer, is_paper = _Proposer(history, rng), method == "paper"
    name, tau = None, None
    if len(proposer.nets) < _MIN_SCORED:
        chosen = proposer.papers_sample() if is_paper else proposer.feasible_sample(total)
    else:
        surrogate, score = proposer.fit_surrogate()
        name, tau = surrogate.name, surrogate.kendall_tau
        chosen = proposer.papers_round(score) if is_paper else proposer.feasible_round(score)
    seconds = round(time.perf_counter() - began, 2)
    return history.limits.space.texts(chosen), Round(seconds, name, tau)


class _Proposer:
    """The ways of choosing nets, given the `nets` that have an `accuracy` so far."""

    def __init__(self, history: History, rng: np.random.Generator) -> None:
        self.nets, self.accuracy = history.scored()
        self._limits, self._space, self._rng = history.limits, history.limits.space, rng
        self._tried = {evaluation.arch for evaluation in history.evaluations}

    def papers_sample(self) -> Encoded:
        """Returns the smallest net, the largest, and random ones, whether feasible or not."""
        ends = self._space.encode([self._space.smallest(), self._space.largest()])
        # Extra nets are drawn, to make up for those that repeat.
        drawn = self._space.sample_encoded(4 * _PAPER_FIRST_SAMPLE, self._rng)
        return self._untried(np.vstack([ends, drawn]))[:_PAPER_FIRST_SAMPLE]

    def feasible_sample(self, total: int) -> Encoded:
        """Returns a small feasible net, a large one, and random feasible ones."""
        pool = self._untried(self._limits.sample(self._rng))
        smallest, others = pool[:1], pool[1:]
        largest = others[np.argsort(-self._limits.phi(others))[:1]]
        count = max(NETS_PER_ROUND, min(_FIRST_SAMPLE, total // 2))
        return self._untried(np.vstack([smallest, largest, others]))[:count]

    def fit_surrogate(self) -> tuple[Surrogate, ScoreNets]:
        """Returns a surrogate on the nets' choices and counts, and a function that applies it."""
        known_counts = self._log_counts(self.nets)
        centre, scale = known_counts.mean(axis=0), known_counts.std(axis=0) + _MIN_LOG_SPREAD

        def features(nets: Encoded) -> Floats:
            counts = (self._log_counts(nets) - centre) / scale
            return np.hstack([one_hot(self._space, nets), counts])

        surrogate = best_surrogate(features(self.nets), self.accuracy)
        return surrogate, lambda nets: surrogate.predict(features(nets))

    def papers_round(self, score: ScoreNets) -> Encoded:
        """Evolves the known front, and returns nets that are spread out along phi."""
        phi = self._limits.phi(self.nets)
        objectives = np.column_stack([-self.accuracy, phi])
        front = NonDominatedSorting().do(objectives, only_non_dominated_front=True)
        start = _repeated(self.nets[front], max(_PAPER_POPULATION, len(front)))
        last, tried = run_nsga2(
            self._limits, score, start, _PAPER_POPULATION, _PAPER_GENERATIONS, self._rng
        )
        pool = self._untried(last)
        if len(pool) < NETS_PER_ROUND:
            pool = self._untried(np.vstack([last, tried[::-1]]))[:_PAPER_POPULATION]
        return pool[_spread_out(self._limits.phi(pool), phi[front])]

    def feasible_round(self, score: ScoreNets) -> Encoded:
        """Evolves the latest nets, and returns the feasible ones that promise most."""
        limits = self._limits

        def score_if_feasible(nets: Encoded) -> Floats:
            return np.where(limits.feasible(nets), score(nets), self.accuracy.min() - 1)

        count = max(_POPULATION, min(len(self.nets), _MAX_STARTING_NETS))
        start = _repeated(self.nets[::-1], count)
        _, tried = run_nsga2(limits, score_if_feasible, start, _POPULATION, _GENERATIONS, self._rng)
        pool = self._untried(tried[limits.feasible(tried)])
        if len(pool) < NETS_PER_ROUND:
            pool = self._untried(np.vstack([pool, limits.sample(self._rng)]))
        if not len(pool):
            return pool
        known_phi = limits.phi(self.nets)
        return pool[_most_promising(limits.phi(pool), score(pool), known_phi, self.accuracy)]

    def _untried(self, nets: Encoded) -> Encoded:
        """Returns the nets that have not been evaluated, each once and in their order."""
        first_rows: dict[str, int] = {}
        for row, arch in enumerate(self._space.texts(nets)):
            if arch not in self._tried:
                first_rows.setdefault(arch, row)
        return nets[list(first_rows.values())]

    def _log_counts(self, nets: Encoded) -> Floats:
        return np.log(self._limits.values(nets)[:, _COUNTS])


def _repeated(nets: Encoded, count: int) -> Encoded:
    """Returns `count` nets, going round the given ones as often as it takes."""
    return np.resize(nets, (count, nets.shape[1]))


def _spread_out(phi: Floats, known_phi: Floats) -> list[int]:
    """Picks, one by one, the candidate whose phi is farthest from any that is known or picked."""
    picked: list[int] = []
    while len(picked) < min(NETS_PER_ROUND, len(phi)):
        gaps = np.abs(phi[:, None] - np.append(known_phi, phi[picked])).min(axis=1)
        gaps[picked] = -1
        picked.append(int(gaps.argmax()))
    return picked


def _most_promising(
    phi: Floats, predicted: Floats, known_phi: Floats, known_accuracy: Floats
) -> list[int]:
    """Picks, one by one, the candidate that would add most to the area under the front.

    The front is the best accuracy that is reached at each point of a grid over phi.
    """
    all_phi = np.append(phi, known_phi)
    grid = np.linspace(all_phi.min(), 1.1 * all_phi.max(), _GRID_POINTS)
    floor = known_accuracy.min() - known_accuracy.std()
    front = np.where(known_phi[:, None] <= grid, known_accuracy[:, None], floor).max(axis=0)
    curves = np.where(phi[:, None] <= grid, predicted[:, None], -np.inf)
    picked: list[int] = []
    while len(picked) < min(NETS_PER_ROUND, len(phi)):
        lead = curves - front
        # Where no candidate is expected to add anything, the one that comes nearest is tried.
        gains = np.maximum(lead, 0).sum(axis=1) + np.minimum(lead.max(axis=1), 0)
        gains[picked] = -np.inf
        picked.append(int(gains.argmax()))
        front = np.maximum(front, curves[picked[-1]])
    return picked
