"""PFNAS from start to end, and the searches that it is compared with."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from latency_tables.tables.interface import LatencyTable
from pfnas_client.pfnas.controller import Controller
from pfnas_client.pfnas.evaluator import Evaluator
from pfnas_client.pfnas.frontier import BUDGET_KEYS, Frontier
from pfnas_client.pfnas.policy_gradient import (
    Reward,
    ShowShare,
    train_on_reward,
    train_with_feedback,
)
from pfnas_client.progress import ReportProgress, ignore_progress
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.costs import CostFunction
from pfnas_client.search.evolution import evolve
from pfnas_client.search.sources import AccuracySource, open_accuracy
from pfnas_client.search.triplets import ScoreNets, Triplets, scored
from pfnas_client.training.threads import torch_threads

METHODS = ("refined", "paper", "multi-objective", "random", "evolution")
DEFAULT_SAMPLES, DEFAULT_STEPS, DEFAULT_BUDGET_COUNT = 16_000, 900, 5
MIN_SAMPLES, MAX_SAMPLES, MAX_BUDGETS = 20, 1_000_000, 64

_MNASNET_EXPONENT = -0.07
_ENTROPY_PER_SPREAD = 0.03  # The multi-objective reward is on the scale of the accuracies.
_MIN_ANCHORS = 9
_STEPS_PER_GENERATION, _EVOLUTION_ROUNDS = 6, 4
_SAMPLING_ENDS, _TRAINING_ENDS = 0.1, 0.85  # These are shares of the progress bar.


def search(
    table: LatencyTable | Space,
    accuracy: AccuracySource | Accuracy,
    budgets: Iterable[float] | None = None,
    *,
    budget_in: str = "latency",
    resolutions: Iterable[int] | None = None,
    method: str = "refined",
    per_budget: bool = False,
    samples: int = DEFAULT_SAMPLES,
    triplets: Triplets | None = None,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    progress: ReportProgress = ignore_progress,
) -> Frontier:
    """Searches a table's space, and returns a frontier that answers any budget.

    For budgets in `macs` or `memory`, a space will do in the place of a table. `triplets` are
    measured nets to learn from, in the place of `samples` random ones.
    """
    cost = _cost_function(table, resolutions, budget_in)
    wanted = [] if budgets is None else list(map(float, budgets))
    check_settings(budget_in, wanted, method, per_budget, samples)
    cost.require_reachable(wanted)
    source = open_accuracy(accuracy, cost.space)
    # The search's own products are small, and its threads would stall on a busy machine. A source
    # that is not cheap may well train a net, so it keeps the threads.
    score = source if source.cheap else torch_threads(torch.get_num_threads())(source)
    run = _Run(cost, score, source.cheap, steps, np.random.default_rng(seed), progress)

    with torch.random.fork_rng(devices=[]), threadpool_limits(1, "blas"), torch_threads(1):
        torch.manual_seed(seed)
        sample = run.draw_sample(samples) if triplets is None else _within(cost.space, triplets)
        wanted = wanted or _default_budgets(sample.cost, cost.lowest)
        known = run.price(sample)
        controllers = []
        if method == "refined":
            controller, known = run.train_refined(sorted(set(wanted)), known)
            controllers = [controller]
        elif method in ("paper", "multi-objective"):
            controllers = run.train_baseline(method, sorted(set(wanted)), per_budget, sample)
        if method in ("refined", "evolution"):
            known = run.evolve_front(known, wanted)
    return Frontier(cost, wanted, method, known.front(), seed, controllers, source, sample)


def check_settings(
    budget_in: str, budgets: list[float], method: str, per_budget: bool, samples: int
) -> None:
    """Raises an InputError for settings that `search` does not take. It needs no table."""
    if budget_in not in BUDGET_KEYS:
        raise InputError(f"a budget is in {listing(BUDGET_KEYS)}, not in {budget_in}")
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; there are {listing(METHODS)}")
    if per_budget and method not in ("paper", "multi-objective"):
        raise InputError("one search per budget goes with the method paper or multi-objective")
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES or len(budgets) > MAX_BUDGETS:
        raise InputError(
            f"give {MIN_SAMPLES} to {MAX_SAMPLES:,} samples, and up to {MAX_BUDGETS} budgets"
        )


def _cost_function(
    table: LatencyTable | Space, resolutions: Iterable[int] | None, budget_in: str
) -> CostFunction:
    if isinstance(table, Space):
        return CostFunction(table.at(resolutions), None, budget_in)
    if table.own_space is None:
        raise InputError("a kernel table needs a space to search: pass table.on(space)")
    return CostFunction(table.own_space.at(resolutions), table.on(), budget_in)


def _within(space: Space, triplets: Triplets) -> Triplets:
    """Returns the triplets that have one of the space's resolutions."""
    kept = triplets.take(np.isin(triplets.nets[:, -1], space.resolutions))
    if not len(kept.cost):
        raise InputError(f"no measured net is at {listing(space.resolutions)} px")
    return kept


def _default_budgets(costs: Floats, lowest: float) -> list[float]:
    """Returns budgets that span nearly all the sampled costs, rounded up to three digits."""
    spread = np.linspace(np.quantile(costs, 0.02), np.quantile(costs, 0.98), DEFAULT_BUDGET_COUNT)
    upwards = Context(prec=3, rounding=ROUND_CEILING)
    return [float(upwards.create_decimal(max(budget, lowest))) for budget in spread.tolist()]


@dataclass
class _Run:
    """The stages of one search, and what they share."""

    cost: CostFunction
    score: ScoreNets
    is_cheap: bool
    steps: int
    rng: np.random.Generator
    progress: ReportProgress

    def draw_sample(self, count: int) -> Triplets:
        """Returns random nets with their costs and scores."""
        nets, scores = self.cost.sample(count, self.rng), []
        parts = np.array_split(nets, min(count, 100))
        for number, part in enumerate(parts):
            self.progress(_SAMPLING_ENDS * number / len(parts), "scoring random nets")
            scores.append(self.score(part))
        return Triplets(nets, self.cost(nets), np.concatenate(scores))

    def price(self, sample: Triplets) -> Triplets:
        """Returns the space's extremes and the sample, at the costs that budgets apply to."""
        extremes = scored(self.cost.extremes, self.cost, self.score)
        known = extremes.plus(sample._replace(cost=self.cost(sample.nets)))
        return known.take(np.isfinite(known.cost))

    def train_refined(self, budgets: list[float], known: Triplets) -> tuple[Controller, Triplets]:
        """Returns a trained controller, and the known triplets with those that training scored."""
        # A few budgets that are far apart get anchors between them as well.
        gaps = len(budgets) - 1
        anchors_per_gap = math.ceil((_MIN_ANCHORS - 1) / max(gaps, 1))
        positions = np.arange(gaps * anchors_per_gap + 1) / anchors_per_gap
        anchors = np.interp(positions, range(len(budgets)), budgets).tolist()
        controller = Controller(self.cost.space, anchors, direct=True)
        evaluator = Evaluator(self.cost.space, anchors, knows_cost=True)
        show_share = self._training_progress(0, 1)
        known = train_with_feedback(
            controller, evaluator, known, self.cost, self.score, self.steps, self.rng, show_share
        )
        return controller, known

    def train_baseline(
        self, method: str, budgets: list[float], per_budget: bool, sample: Triplets
    ) -> list[Controller]:
        """Returns the paper's kind of controller: one for all the budgets, or one for each."""
        groups = [[budget] for budget in budgets] if per_budget else [budgets]
        controllers = []
        for number, anchors in enumerate(groups):
            if method == "paper":
                reward, entropy_weight = self._learned_reward(anchors, sample), 1.0
            else:
                reward = self._weighted_product_reward(sample)
                entropy_weight = _ENTROPY_PER_SPREAD * float(sample.accuracy.std())
            controller = Controller(self.cost.space, anchors, direct=False)
            steps, show_share = self.steps * 2 // 3, self._training_progress(number, len(groups))
            train_on_reward(controller, reward, entropy_weight, steps, self.rng, show_share)
            controllers.append(controller)
        return controllers

    def evolve_front(self, known: Triplets, budgets: list[float]) -> Triplets:
        """Improves the known nets by evolution.

        A costly source is replaced by a predictor, and scores only some of what each round finds.
        """
        self.progress(_TRAINING_ENDS, "evolving the best nets")
        generations = max(_EVOLUTION_ROUNDS, self.steps // _STEPS_PER_GENERATION)
        if self.is_cheap:
            return evolve(known, self.cost, self.score, budgets, generations, self.rng)
        extra_per_round = max(10, len(known.cost) // 16)
        for _ in range(_EVOLUTION_ROUNDS):
            predict = self._cheap_score(known)
            start = known._replace(accuracy=predict(known.nets))
            found = evolve(
                start, self.cost, predict, budgets, generations // _EVOLUTION_ROUNDS, self.rng
            )
            best_for_budgets = np.searchsorted(found.cost, budgets, "right") - 1
            extra = self.rng.permutation(len(found.cost))[:extra_per_round]
            chosen = found.nets[np.append(best_for_budgets, extra)]
            known = known.plus(scored(chosen, self.cost, self.score))
        return known

    def _learned_reward(self, anchors: list[float], sample: Triplets) -> Reward:
        evaluator = Evaluator(self.cost.space, anchors, knows_cost=False)
        evaluator.fit(sample, self.steps, self.rng)
        return lambda nets, budgets: evaluator.forward(nets, self.cost(nets), budgets)

    def _weighted_product_reward(self, sample: Triplets) -> Reward:
        """Returns MnasNet's reward, which is accuracy * (cost / budget) ** -0.07."""
        predict = self._cheap_score(sample)

        def reward(nets: Encoded, budgets: Floats) -> Tensor:
            rewards = predict(nets) * (self.cost(nets) / budgets) ** _MNASNET_EXPONENT
            return torch.from_numpy(rewards).float()

        return reward

    def _cheap_score(self, known: Triplets) -> ScoreNets:
        """Returns the source itself if it is cheap, and otherwise a predictor of it."""
        if self.is_cheap:
            return self.score
        from pfnas_client.search.ridge_predictor import RidgePredictor

        return RidgePredictor(self.cost.space, known.nets, known.accuracy)

    def _training_progress(self, number: int, count: int) -> ShowShare:
        """Returns the function through which one of several controllers reports its progress."""

        def show_share(share: float) -> None:
            done = _SAMPLING_ENDS + (_TRAINING_ENDS - _SAMPLING_ENDS) * (number + share) / count
            self.progress(done, "training the controller")

        return show_share
