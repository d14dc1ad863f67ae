"""Defines what every kind of build does: it plans rounds of visits, and then makes a table."""

from typing import NamedTuple, Protocol

import numpy as np

from latency_tables.building.visit_log import VisitLog
from latency_tables.building.work import Work
from latency_tables.tables.interface import LatencyTable


class Round(NamedTuple):
    """The visits to make next."""

    work: list[Work]
    """This is empty once the build has all that it needs."""
    expected_s: float | None
    """The device's time that the whole build should take, or None if that is not known yet."""


class Build(Protocol):
    """A build keeps no state: it is a function of its log. So it can resume at any time."""

    def next_round(self, log: VisitLog) -> Round:
        """Plans the next visits, or raises a MeasurementError if the build cannot go on."""

    def table(self, log: VisitLog) -> LatencyTable:
        """Makes the table, once `next_round` has nothing left to ask for."""


def shuffled(work: list[Work], rng: np.random.Generator) -> list[Work]:
    """Returns the work in random order, so that drift cannot line up with any kind of net."""
    return [work[position] for position in rng.permutation(len(work))]
