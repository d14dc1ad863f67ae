"""The Pareto dominance rule, and the network that learns it as a reward."""

import numpy as np
import torch
from torch import Tensor, nn

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.pfnas.controller import blend
from pfnas_client.search.evolution import Triplets
from pfnas_client.search.features import decision_sizes, one_hot

_BATCH = 256
_OVER_BUDGET = -1e3  # below any score that the network gives


def dominates(cost: Tensor, accuracy: Tensor, budget: float) -> Tensor:
    """For each pair: 1 where the first is better, -1 where the second is, 0 for a tie.

    If both meet the budget the more accurate one is better, and otherwise the cheaper one.
    """
    meets = cost <= budget
    by_accuracy, by_cost = accuracy[:, None] - accuracy, cost - cost[:, None]
    return torch.where(meets[:, None] & meets, by_accuracy, by_cost).sign()


class Evaluator(nn.Module):
    """R(α | T). The paper's has to learn the cost too; one that `knows_cost` is told it."""

    def __init__(self, space: Space, anchors: list[float], knows_cost: bool) -> None:
        super().__init__()
        self._space, self._anchors, self._knows_cost = space, anchors, knows_cost
        inputs, width = int(decision_sizes(space).sum()) + len(anchors), 256 if knows_cost else 512
        self.layers = nn.Sequential(
            nn.Linear(inputs, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 1),
        )

    def forward(self, nets: Encoded, cost: Floats, budgets: Floats) -> Tensor:
        # Once it is told the cost, a net's worth within budget does not depend on the budget.
        condition = blend(self._anchors, budgets) * (not self._knows_cost)
        x = torch.cat([torch.from_numpy(one_hot(self._space, nets)), condition], dim=1)
        score: Tensor = self.layers(x)[:, 0]
        if not self._knows_cost:
            return score
        excess = torch.from_numpy(np.minimum(cost / budgets, 100)).float()
        return torch.where(torch.from_numpy(cost <= budgets), score, _OVER_BUDGET * excess)

    def learn(self, optimiser: torch.optim.Optimizer, batch: Triplets, budget: float) -> None:
        """One step on the ranking loss over all pairs of the batch."""
        score = self(batch.nets, batch.cost, np.full(len(batch.cost), budget))
        order = dominates(
            torch.from_numpy(batch.cost), torch.from_numpy(batch.accuracy), budget
        ).float()
        loss = nn.functional.softplus(-order * (score[:, None] - score)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    def fit(
        self, triplets: Triplets, steps: int, rng: np.random.Generator
    ) -> torch.optim.Optimizer:
        optimiser = torch.optim.Adam(self.parameters(), 2e-3, fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 2e-3 * (1.2 - step / steps)
            budget = np.inf if self._knows_cost else self._anchors[step % len(self._anchors)]
            self.learn(
                optimiser, triplets.take(rng.integers(len(triplets.cost), size=_BATCH)), budget
            )
        return optimiser
