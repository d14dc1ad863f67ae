"""Policy gradient for the controller: the paper's way, and ours."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from pfnas_client.pfnas.controller import Controller
from pfnas_client.pfnas.evaluator import Evaluator
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.costs import Cost
from pfnas_client.search.evolution import Triplets, scored
from pfnas_client.search.features import effective

Reward = Callable[[Encoded, Floats], Tensor]  # of nets, and the budget of each
Tick = Callable[[float], None]  # is told the share done

_GROUPS, _GROUP = 10, 16  # budgets in a step, and nets for each
_FEEDBACK_EVERY = 6


def _ascend(optimiser: torch.optim.Optimizer, controller: Controller, objective: Tensor) -> None:
    optimiser.zero_grad()
    (-objective).backward()
    torch.nn.utils.clip_grad_norm_(controller.parameters(), 1.0)
    optimiser.step()


def train_plainly(
    controller: Controller,
    reward: Reward,
    entropy: float,
    steps: int,
    rng: np.random.Generator,
    tick: Tick,
) -> None:
    """On the raw reward, at the anchors alone."""
    optimiser = torch.optim.Adam(controller.parameters(), 5e-3, fused=True)
    budgets = np.repeat(controller.anchors, 2 * _GROUP)
    for step in range(steps):
        nets = controller.sample(budgets, rng)
        with torch.no_grad():
            rewards = reward(nets, budgets).view(len(controller.anchors), -1)
        advantage = (rewards - rewards.mean(dim=1, keepdim=True)).flatten()
        logs, entropies = controller(nets, budgets)
        _ascend(
            optimiser, controller, (logs.sum(0) * advantage + entropy * entropies.sum(0)).mean()
        )
        tick(step / steps)


def train_with_feedback(
    controller: Controller,
    evaluator: Evaluator,
    triplets: Triplets,
    cost: Cost,
    accuracy: Accuracy,
    steps: int,
    rng: np.random.Generator,
    tick: Tick,
) -> Triplets:
    """At budgets between the anchors too. Some samples are scored, to teach the evaluator.

    Good nets lie far from a random sample, where the evaluator would otherwise be guessing.
    """
    teacher = evaluator.fit(triplets, steps // 2, rng)
    optimiser = torch.optim.Adam(controller.parameters(), betas=(0.8, 0.98), fused=True)
    anchors, allowance = np.array(controller.anchors), 2 * len(triplets.cost)
    for step in range(steps):
        done = step / steps
        optimiser.param_groups[0]["lr"] = 1e-2 * min(1, 0.1 + 10 * done, 2.05 - 2 * done)
        position = (np.arange(_GROUPS) + rng.random(_GROUPS)) / _GROUPS * (len(anchors) - 0.6) - 0.2
        budgets = np.repeat(np.interp(position, np.arange(len(anchors)), anchors), _GROUP)
        nets = controller.sample(budgets, rng)
        costs = cost(nets)
        with torch.no_grad():
            rewards = evaluator(nets, costs, budgets).view(_GROUPS, _GROUP, 1)
        # Only the order of rewards means anything. Missing the budget costs more as it settles.
        advantage = (rewards - rewards.transpose(1, 2)).sign().mean(dim=2)
        advantage -= 4 * done**2 * torch.from_numpy(costs > budgets).view(_GROUPS, _GROUP)
        advantage -= advantage.mean(dim=1, keepdim=True)
        logs, entropies = controller(nets, budgets)
        matters = torch.from_numpy(effective(cost.space, nets)[:, controller.order].T)
        gain = (logs * matters).sum(0) * advantage.flatten()
        _ascend(optimiser, controller, (gain + 0.08 * (1 - done) * entropies.sum(0)).mean())

        if step % _FEEDBACK_EVERY == 0 and len(triplets.cost) < allowance * (0.5 + done / 2):
            triplets = triplets.plus(scored(nets, cost, accuracy))
        if step % 2:
            recent = len(triplets.cost) - 1 - rng.exponential(1000, 192).astype(int)
            evaluator.learn(teacher, triplets.take(recent % len(triplets.cost)), np.inf)
        tick(done)
    return triplets
