"""Runs Once-for-All's evolution, with a table as its measure of latency.

Usage: python ofa_search.py TABLE BUDGET_MS

The `ofa` package also imports torchvision and gdown, which it does not install.
"""

import sys

import numpy as np
from ofa.tutorial import EvolutionFinder

from latency_tables import load_table

table, budget_ms = load_table(sys.argv[1]), float(sys.argv[2])
if budget_ms < table(table.space.smallest()):  # The finder would draw nets for ever.
    sys.exit(f"no net is as fast as {budget_ms} ms")


class Accuracy:
    """Scores archs by their MACs. Put `ofa.tutorial.AccuracyPredictor` in its place."""

    def predict_accuracy(self, archs: list[dict]) -> np.ndarray:
        return np.array([table.space.parse(arch).counts.macs / 1e6 for arch in archs])


# The finder's own kind of latency, "note10", stops to ask for a budget from 15 to 60 ms.
EvolutionFinder.valid_constraint_range["table"] = [0, np.inf]
finder = EvolutionFinder("table", budget_ms, table, Accuracy(), max_time_budget=20)
history, (accuracy, best_arch, latency_ms) = finder.run_evolution_search()
print(table.space.parse(best_arch))
