"""Counts the arithmetic in a model's graph."""

import numpy as np

from latency_tables.kernels.features import describe
from latency_tables.kernels.fusion import fuse
from latency_tables.kernels.rules import FusionRules
from latency_tables.models.graph import ModelGraph


def count_macs(graph: ModelGraph) -> int:
    """Returns the multiply-adds of all the nodes whose shapes are known."""
    unfused = fuse(graph, FusionRules({}).place).kernels
    return int(np.nansum(describe(graph, unfused)["macs"]))
