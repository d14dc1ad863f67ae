"""CNAS: the most accurate nets within hard limits, from few evaluations."""

from pfnas_client.cnas.history import Evaluation, History
from pfnas_client.cnas.limits import Limits
from pfnas_client.cnas.rounds import METHODS, search

__all__ = ["METHODS", "Evaluation", "History", "Limits", "search"]
