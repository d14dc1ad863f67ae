"""What a search leaves: something that answers any budget."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latency_tables.errors import InputError
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Arch
from pfnas_client.pfnas.controller import Controller
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.costs import Cost
from pfnas_client.search.evolution import Triplets, scored

Result = dict[str, Any]

_CANDIDATES = 256
BUDGET_KEYS = {"latency": "budget_ms", "macs": "budget_million_macs", "memory": "budget_mb"}


@dataclass
class Frontier:
    cost: Cost
    budgets: list[float]
    method: str
    known: Triplets  # the front of the nets scored so far, cheapest first
    seed: int
    controllers: list[Controller] = field(default_factory=list)  # one, or one for each budget
    accuracy: Accuracy | None = None  # without it, answers come from `known` alone
    random_sample: Triplets | None = None

    def results(self) -> list[Result]:
        """One for each budget that it was trained on."""
        return [self.ask(budget) for budget in self.budgets]

    def ask(self, budget: float, refine: bool = True) -> Result:
        """The most accurate net found that meets the budget, trained on or not.

        Without `refine`, that is the best of the controller's own samples.
        """
        return self.describe(self.pick(budget, refine), budget)

    def sample(self, budget: float, count: int) -> list[Arch]:
        """Straight from the controller: some may miss the budget."""
        return self.cost.space.decode(self.sample_encoded(budget, count))

    def sample_encoded(self, budget: float, count: int) -> Encoded:
        if not self.controllers:
            raise InputError(f"the method {self.method} has no controller")
        below = [each for each in self.controllers if each.anchors[0] <= budget]
        rng = np.random.default_rng(self.seed)
        return (below or self.controllers[:1])[-1].sample(np.full(count, float(budget)), rng)

    def pick(self, budget: float, refine: bool = True) -> Triplets:
        """A single triplet."""
        self.cost.require_reachable([budget])
        options = self.known.take(self.known.cost <= budget)
        if self.controllers and self.accuracy:
            nets = self.sample_encoded(budget, _CANDIDATES)
            nets = nets[self.cost(nets) <= budget][: None if self.accuracy.cheap else 16]
            own = scored(nets, self.cost, self.accuracy)
            if refine and self.method == "refined":
                options = options.plus(own)
            elif len(nets):  # a controller that never meets the budget falls back on `known`
                options = own
        return options.take(np.argmax(options.accuracy, keepdims=True))

    def forget(self, picked: Triplets) -> None:
        """So that a net that overshot is not offered again. The cheapest always stays."""
        kept = (self.known.nets != picked.nets).any(axis=1)
        kept[0] = True
        self.known = self.known.take(kept)

    def describe(self, picked: Triplets, budget: float) -> Result:
        cost = self.cost
        (arch,) = cost.space.decode(picked.nets)
        priced = cost.table and not np.isnan(cost.table.priced(picked.nets)[0])
        latency = (
            cost.table.predict(arch).result() if cost.table and priced else {"latency_ms": None}
        )
        head = {
            BUDGET_KEYS[cost.kind]: budget,
            "arch": str(arch),
            "accuracy": float(picked.accuracy[0]),
        }
        return head | latency | arch.counts._asdict() | {"subnet": arch.to_dict()}
