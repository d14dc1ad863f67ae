"""PFNAS, or Pareto-frontier-aware search: train once, and then get a net for any budget."""

from latency_tables.base.extras import require

require("torch", "PFNAS")

from pfnas_client.pfnas.frontier import Frontier
from pfnas_client.pfnas.frontier_file import load_frontier, save_frontier
from pfnas_client.pfnas.methods import METHODS, search
from pfnas_client.pfnas.verification import verified

__all__ = ["METHODS", "Frontier", "load_frontier", "save_frontier", "search", "verified"]
