"""What a search has evaluated so far, and the best nets among that."""

from dataclasses import dataclass, field

import numpy as np
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

from latency_tables.base.arrays import Floats
from latency_tables.errors import MeasurementError
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Arch, Space
from pfnas_client.cnas.limits import Limits
from pfnas_client.search.winners import Winner


@dataclass(frozen=True)
class Evaluation:
    """One net, and either its accuracy or the error that its evaluation ended with."""

    arch: str
    accuracy: float | None = None
    error: str | None = None
    round: int = 0


@dataclass(frozen=True)
class Round:
    """How one batch of nets was chosen. A first sample has no surrogate."""

    seconds: float
    surrogate: str | None = None
    kendall_tau: float | None = None


def scored_nets(space: Space, evaluations: list[Evaluation]) -> tuple[Encoded, Floats]:
    """Returns the nets whose evaluation succeeded, and their accuracies."""
    successes = [each for each in evaluations if each.accuracy is not None]
    nets = space.encode([each.arch for each in successes])
    return nets, np.array([each.accuracy for each in successes])


@dataclass
class History:
    """A search's evaluations and rounds, in their order."""

    limits: Limits
    evaluations: list[Evaluation] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    """The archs of the last round that are still to be evaluated."""

    @property
    def failures(self) -> int:
        """How many evaluations ended with an error."""
        return sum(each.accuracy is None for each in self.evaluations)

    def scored(self) -> tuple[Encoded, Floats]:
        """Returns the nets whose evaluation succeeded, and their accuracies."""
        return scored_nets(self.limits.space, self.evaluations)

    def top(self, count: int) -> list[Winner]:
        """Returns the best feasible nets.

        The Pareto front of accuracy against phi comes first, most accurate first, and then the
        next front.
        """
        nets, accuracy = self.scored()
        is_feasible = self.limits.feasible(nets)
        if not is_feasible.any():
            raise MeasurementError(
                f"none of the {len(nets)} nets that were scored meets the limits"
            )
        nets, accuracy = nets[is_feasible], accuracy[is_feasible]
        phi = self.limits.phi(nets)
        _, fronts = NonDominatedSorting().do(np.column_stack([-accuracy, phi]), return_rank=True)
        best = np.lexsort((-accuracy, fronts))[:count]
        return [
            self._describe(arch, float(accuracy[index]), float(phi[index]))
            for index, arch in zip(best, self.limits.space.decode(nets[best]), strict=True)
        ]

    def _describe(self, arch: Arch, accuracy: float, phi: float) -> Winner:
        latencies = [table.predict(arch).result() for table in self.limits.tables]
        return {
            "arch": str(arch),
            "accuracy": accuracy,
            "phi": phi,
            **(latencies[0] if latencies else {"latency_ms": None}),
            **arch.counts._asdict(),
            "latencies": latencies,
            "space": self.limits.space.name,
            "subnet": arch.to_dict(),
        }
