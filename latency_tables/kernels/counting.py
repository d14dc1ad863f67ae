"""Counts the arithmetic in a model's graph."""

import numpy as np

from latency_tables.kernels.features import MACS, describe
from latency_tables.kernels.fusion import Rules, fuse
from latency_tables.models.graph import ModelGraph


def count_macs(graph: ModelGraph) -> int:
    """Returns the multiply-adds of all the nodes whose shapes are known."""
    unfused, _ = fuse(graph, Rules({}).fate)
    return int(np.nansum(describe(graph, unfused).features[:, MACS]))
