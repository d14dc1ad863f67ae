"""The Pareto dominance rule, and the network that learns it in order to reward the controller."""

import numpy as np
import torch
from torch import Tensor, nn

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.pfnas.controller import anchor_weights
from pfnas_client.search.features import decision_sizes, one_hot
from pfnas_client.search.triplets import Triplets

_BATCH, _LEARNING_RATE = 256, 2e-3
_OVER_BUDGET_REWARD = -1e3  # This is below any reward that the network gives.
_MAX_OVERSHOOT = 100  # This keeps the reward of a net with an infinite cost finite.


def dominates(cost: Tensor, accuracy: Tensor, budget: float) -> Tensor:
    """Compares all pairs: 1 where the row's net is better, -1 where the column's is, else 0.

    If both meet the budget the more accurate one is better, and otherwise the cheaper one.
    """
    meets = cost <= budget
    by_accuracy, by_cost = accuracy[:, None] - accuracy, cost - cost[:, None]
    return torch.where(meets[:, None] & meets, by_accuracy, by_cost).sign()


class Evaluator(nn.Module):
    """Gives a net's reward under a budget. Only the order of rewards has a meaning.

    The paper's evaluator has to learn the cost as well. One that `knows_cost` is told it, so its
    network only ranks accuracy.
    """

    def __init__(self, space: Space, anchors: list[float], knows_cost: bool) -> None:
        super().__init__()
        self._space, self._anchors, self._knows_cost = space, anchors, knows_cost
        inputs = int(decision_sizes(space).sum()) + len(anchors)
        width = 256 if knows_cost else 512
        self.layers = nn.Sequential(
            nn.Linear(inputs, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 1),
        )
        self._optimiser = torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True)

    def forward(self, nets: Encoded, cost: Floats, budgets: Floats) -> Tensor:
        """Returns the reward of each net under its own budget."""
        condition = anchor_weights(self._anchors, budgets)
        if self._knows_cost:  # Then a feasible net's worth does not depend on the budget.
            condition = torch.zeros_like(condition)
        features = torch.cat([torch.from_numpy(one_hot(self._space, nets)), condition], dim=1)
        rewards: Tensor = self.layers(features)[:, 0]
        if not self._knows_cost:
            return rewards
        overshoot = torch.from_numpy(np.minimum(cost / budgets, _MAX_OVERSHOOT)).float()
        meets = torch.from_numpy(cost <= budgets)
        return torch.where(meets, rewards, _OVER_BUDGET_REWARD * overshoot)

    def learn(self, batch: Triplets, budget: float) -> None:
        """Takes one step on the ranking loss over all the pairs of a batch."""
        rewards = self(batch.nets, batch.cost, np.full(len(batch.cost), budget))
        order = dominates(torch.from_numpy(batch.cost), torch.from_numpy(batch.accuracy), budget)
        loss = nn.functional.softplus(-order.float() * (rewards[:, None] - rewards)).mean()
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()

    def fit(self, triplets: Triplets, steps: int, rng: np.random.Generator) -> None:
        """Learns from random batches, at a rate that falls to a fifth. The anchors take turns."""
        for step in range(steps):
            self._optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1.2 - step / steps)
            budget = np.inf if self._knows_cost else self._anchors[step % len(self._anchors)]
            self.learn(triplets.take(rng.integers(len(triplets.cost), size=_BATCH)), budget)
