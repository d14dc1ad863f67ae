"""What a search leaves: the best nets that it scored, and controllers that draw more."""

from dataclasses import dataclass, field

import numpy as np

from latency_tables.errors import InputError
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Arch
from pfnas_client.pfnas.controller import Controller
from pfnas_client.search.accuracy import Accuracy, Fingerprint
from pfnas_client.search.costs import CostFunction
from pfnas_client.search.sources import SourceOptions
from pfnas_client.search.triplets import Triplets, scored
from pfnas_client.search.winners import Winner
from pfnas_client.training.threads import torch_threads

BUDGET_KEYS = {"latency": "budget_ms", "macs": "budget_million_macs", "memory": "budget_mb"}
"""The key under which a result states its budget, for each kind of budget."""

_CANDIDATES = 256
_COSTLY_CANDIDATES = 16  # A source that is not cheap scores only this many of them.


@dataclass(frozen=True)
class SourceRecord:
    """Describes the source of a search's scores, so that it can be recognised and opened again."""

    fingerprint: Fingerprint
    options: SourceOptions
    scores: dict[str, float]
    """What the source gave for a few archs."""


@dataclass
class Frontier:
    """Answers any budget with a net."""

    cost: CostFunction
    budgets: list[float]
    """The budgets that it was trained on."""
    method: str
    known: Triplets
    """The Pareto front of the nets that were scored, cheapest first."""
    seed: int
    controllers: list[Controller] = field(default_factory=list)
    """There are none, one, or one for each budget in rising order."""
    accuracy: Accuracy | None = None
    """Without this, the answers come from `known` alone."""
    random_sample: Triplets | None = None
    source_record: SourceRecord | None = None
    """What its file said about the accuracy source, if it was loaded from one."""

    def results(self) -> list[Winner]:
        """Returns the answer to each budget that it was trained on."""
        return [self.ask(budget) for budget in self.budgets]

    def ask(self, budget: float, refine: bool = True) -> Winner:
        """Returns the most accurate net that is found within any budget.

        Without `refine`, that is the best of the controller's own samples.
        """
        return self.describe(self.pick(budget, refine), budget)

    def sample(self, budget: float, count: int) -> list[Arch]:
        """Returns archs straight from the controller. Some may miss the budget."""
        return self.cost.space.decode(self.sample_encoded(budget, count))

    def sample_encoded(self, budget: float, count: int) -> Encoded:
        """Returns the nets of `sample` as an array."""
        if not self.controllers:
            raise InputError(f"the method {self.method} has no controller")
        within = [each for each in self.controllers if each.anchors[0] <= budget]
        controller = within[-1] if within else self.controllers[0]
        with torch_threads(1):
            budgets = np.full(count, float(budget))
            return controller.sample(budgets, np.random.default_rng(self.seed))

    def pick(self, budget: float, refine: bool = True) -> Triplets:
        """Returns the one triplet that `ask` describes."""
        self.cost.require_reachable([budget])
        options = self.known.take(self.known.cost <= budget)
        if self.controllers and self.accuracy:
            nets = self.sample_encoded(budget, _CANDIDATES)
            nets = nets[self.cost(nets) <= budget]
            if not self.accuracy.cheap:
                nets = nets[:_COSTLY_CANDIDATES]
            sampled = scored(nets, self.cost, self.accuracy)
            if refine and self.method == "refined":
                options = options.plus(sampled)
            elif len(nets):  # A controller that never meets the budget leaves the known nets.
                options = sampled
        return options.take(np.argmax(options.accuracy, keepdims=True))

    def forget(self, picked: Triplets) -> None:
        """Drops a net that overshot on the device from the known ones. The cheapest stays."""
        is_kept = (self.known.nets != picked.nets).any(axis=1)
        is_kept[0] = True
        self.known = self.known.take(is_kept)

    def describe(self, picked: Triplets, budget: float) -> Winner:
        """Returns the result for a triplet from `pick`."""
        (arch,) = self.cost.space.decode(picked.nets)
        table = self.cost.table
        # The first release let a net without a price win under a budget of MACs or memory.
        if table and not np.isnan(table.priced(picked.nets)[0]):
            latency = table.predict(arch).result()
        else:
            latency = {"latency_ms": None}
        return {
            BUDGET_KEYS[self.cost.kind]: budget,
            "arch": str(arch),
            "accuracy": float(picked.accuracy[0]),
            **latency,
            **arch.counts._asdict(),
            "subnet": arch.to_dict(),
        }
