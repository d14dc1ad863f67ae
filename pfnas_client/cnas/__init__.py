"""CNAS: the most accurate nets within hard limits, from few evaluations."""

from pfnas_client.cnas.limits import Limits
from pfnas_client.cnas.rounds import METHODS, Outcome, search

__all__ = ["METHODS", "Limits", "Outcome", "search"]
