"""Trains the controller by policy gradient, in the paper's way or in the refined one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from pfnas_client.pfnas.controller import Controller
from pfnas_client.pfnas.evaluator import Evaluator
from pfnas_client.search.costs import CostFunction
from pfnas_client.search.features import effective_decisions
from pfnas_client.search.triplets import ScoreNets, Triplets, scored

Reward = Callable[[Encoded, Floats], Tensor]
"""Takes nets and the budget of each, and returns their rewards."""
ShowShare = Callable[[float], None]
"""Takes the share of the training that is done."""

_PLAIN_LEARNING_RATE, _NETS_PER_ANCHOR = 5e-3, 32

_PEAK_LEARNING_RATE = 1e-2
_BUDGETS_PER_STEP, _NETS_PER_BUDGET = 10, 16
_FIRST_ENTROPY_WEIGHT = 0.08  # It falls to zero.
_LAST_OVERSHOOT_PENALTY = 4  # It rises from zero, as the controller settles.
_SCORE_EVERY_STEPS = 6
_FEEDBACK_BATCH, _FEEDBACK_MEAN_AGE = 192, 1000  # The age is counted in nets that were scored.


def train_on_reward(
    controller: Controller,
    reward: Reward,
    entropy_weight: float,
    steps: int,
    rng: np.random.Generator,
    show_share: ShowShare,
) -> None:
    """Trains at the anchors alone. A net's advantage is its reward less the mean at its anchor."""
    optimiser = torch.optim.Adam(controller.parameters(), _PLAIN_LEARNING_RATE, fused=True)
    budgets = np.repeat(controller.anchors, _NETS_PER_ANCHOR)
    for step in range(steps):
        nets = controller.sample(budgets, rng)
        with torch.no_grad():
            rewards = reward(nets, budgets).view(len(controller.anchors), -1)
        advantages = (rewards - rewards.mean(dim=1, keepdim=True)).flatten()
        log_probabilities, entropies = controller(nets, budgets)
        gains = log_probabilities.sum(0) * advantages + entropy_weight * entropies.sum(0)
        _ascend(optimiser, controller, gains.mean())
        show_share(step / steps)


def train_with_feedback(
    controller: Controller,
    evaluator: Evaluator,
    known: Triplets,
    cost: CostFunction,
    score: ScoreNets,
    steps: int,
    rng: np.random.Generator,
    show_share: ShowShare,
) -> Triplets:
    """Trains between the anchors too, and returns the known triplets with those that it scored.

    Good nets lie far from a random sample, where the evaluator would only be guessing. So some of
    the controller's own nets are scored, at most as many as were known, and teach the evaluator.
    """
    evaluator.fit(known, steps // 2, rng)
    optimiser = torch.optim.Adam(controller.parameters(), betas=(0.8, 0.98), fused=True)
    known_at_start = len(known.cost)
    for step in range(steps):
        done = step / steps
        # The rate warms up for a tenth of the steps, and falls during the second half.
        rate_factor = min(1, 0.1 + 10 * done, 2.05 - 2 * done)
        optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * rate_factor
        budgets = _draw_budgets(controller.anchors, rng)
        nets = controller.sample(budgets, rng)
        advantages = _rank_advantages(evaluator, nets, cost(nets), budgets, done)
        _ascend(optimiser, controller, _objective(controller, nets, budgets, advantages, done))

        if step % _SCORE_EVERY_STEPS == 0 and len(known.cost) < known_at_start * (1 + done):
            known = known.plus(scored(nets, cost, score))
        if step % 2:
            ages = rng.exponential(_FEEDBACK_MEAN_AGE, _FEEDBACK_BATCH).astype(int)
            evaluator.learn(known.take((-1 - ages) % len(known.cost)), np.inf)
        show_share(done)
    return known


def _draw_budgets(anchors: list[float], rng: np.random.Generator) -> Floats:
    """Returns a budget for each net of a step. They are spread evenly along the anchors."""
    shares = (np.arange(_BUDGETS_PER_STEP) + rng.random(_BUDGETS_PER_STEP)) / _BUDGETS_PER_STEP
    # The positions reach a fifth past both ends, so that the end anchors themselves are drawn.
    positions = shares * (len(anchors) - 0.6) - 0.2
    return np.repeat(np.interp(positions, np.arange(len(anchors)), anchors), _NETS_PER_BUDGET)


def _rank_advantages(
    evaluator: Evaluator, nets: Encoded, costs: Floats, budgets: Floats, done: float
) -> Tensor:
    """Returns each net's rank among the nets of its budget, less a penalty if it overshoots."""
    shape = (_BUDGETS_PER_STEP, _NETS_PER_BUDGET)
    with torch.no_grad():
        rewards: Tensor = evaluator(nets, costs, budgets).view(*shape, 1)
    advantages: Tensor = (rewards - rewards.transpose(1, 2)).sign().mean(dim=2)
    advantages -= _LAST_OVERSHOOT_PENALTY * done**2 * torch.from_numpy(costs > budgets).view(shape)
    advantages -= advantages.mean(dim=1, keepdim=True)
    return advantages.flatten()


def _objective(
    controller: Controller, nets: Encoded, budgets: Floats, advantages: Tensor, done: float
) -> Tensor:
    """Returns what a step maximises. Only the decisions that affected a net get its credit."""
    log_probabilities, entropies = controller(nets, budgets)
    is_effective = effective_decisions(controller.space, nets)[:, controller.order].T
    gains = (log_probabilities * torch.from_numpy(is_effective)).sum(0) * advantages
    exploration = _FIRST_ENTROPY_WEIGHT * (1 - done) * entropies.sum(0)
    return torch.mean(gains + exploration)


def _ascend(optimiser: torch.optim.Optimizer, controller: Controller, objective: Tensor) -> None:
    optimiser.zero_grad()
    (-objective).backward()
    torch.nn.utils.clip_grad_norm_(controller.parameters(), 1.0)
    optimiser.step()
