"""Finds how a device's pace changed during a build, and which pace its table describes.

Visits fall into periods. A new one begins after a long pause, or where the pace takes a sudden
step, as when a board starts to throttle. The table describes the main period, which is the level
that the device held for the most visits of the latest sitting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from latency_tables.base.arrays import Flags, Floats, Indices
from latency_tables.building.visit_log import VisitLog, VisitRecord, end_times, latencies
from latency_tables.fitting.drift import MAIN_PERIOD

# These are differences in the logarithm of the pace. Smaller changes than a step count as drift.
_LEAST_STEP = np.log(1.15)
_SAME_LEVEL = _LEAST_STEP / 2
_LEAST_VISITS_AT_A_LEVEL = 4
_LEAST_STEP_IN_STANDARD_ERRORS = 5
_VISITS_BESIDE_A_STEP = 30
_MAX_STEPS = 8
_SD_PER_MEDIAN_DEVIATION = 1.4826


@dataclass(frozen=True)
class Periods:
    """The period of each of the visits that a table is fitted to."""

    of_visit: Indices
    warning: str | None = None
    """This names the largest step in the latest sitting, if there is one."""

    @property
    def ends_in_main_period(self) -> bool:
        """Whether the device was at the table's pace when the build ended."""
        return bool(self.of_visit[-1] == MAIN_PERIOD)


def find_periods(log: VisitLog, fitted: Sequence[VisitRecord], log_misses: Floats) -> Periods:
    """Splits the visits that a table is fitted to into periods.

    `log_misses` are the logarithms of their latencies over those of a fit that ignores the pace.
    """
    sittings = log.sittings(fitted)
    periods = sittings - sittings[-1]  # The latest is zero, which is MAIN_PERIOD.
    latest = np.flatnonzero(periods == MAIN_PERIOD)
    misses = log_misses[latest]
    steps = _find_steps(misses)
    if not steps:
        return Periods(periods)

    stretches = [slice(start, stop) for start, stop in pairwise([0, *steps, len(misses)])]
    levels = np.array([np.median(misses[stretch]) for stretch in stretches])
    lengths = np.array([stretch.stop - stretch.start for stretch in stretches])
    is_alike = np.abs(levels[:, None] - levels) < _SAME_LEVEL
    main = int(np.argmax(is_alike @ lengths))
    for stretch, is_main in zip(stretches, is_alike[main], strict=True):
        if not is_main:
            periods[latest[stretch]] = periods.max() + 1

    largest = int(np.argmax(np.abs(np.diff(levels))))
    earlier_visits = sum(record.at_s < fitted[latest[steps[largest]]].at_s for record in log.own)
    return Periods(periods, _describe_step(levels, largest, main, earlier_visits, len(log.own)))


def _describe_step(levels: Floats, step: int, main: int, visit: int, visits: int) -> str:
    """Returns the warning about the step that follows the level at index `step`."""
    before, after = levels[step], levels[step + 1]
    change = np.expm1(after - before)
    kept = "before" if abs(levels[main] - before) < abs(levels[main] - after) else "after"
    return (
        f"The device {'slowed' if change > 0 else 'sped up'} by {abs(change):.0%} at about visit "
        f"{visit} of {visits}. The table keeps to the pace from {kept} that, which held longest. "
        "Let the device settle, or cool, and build again."
    )


def _find_steps(misses: Floats) -> list[int]:
    """Returns the index of the first visit after each step, by binary segmentation."""
    steps: list[int] = []
    unsearched = [(0, len(misses))]
    while unsearched and len(steps) < _MAX_STEPS:
        start, stop = unsearched.pop()
        step = _clearest_step(misses[start:stop])
        if step is not None:
            steps.append(start + step)
            unsearched += [(start, start + step), (start + step, stop)]
    return sorted(steps)


def _clearest_step(misses: Floats) -> int | None:
    """Returns the place where the level changes most clearly, if that change is a step.

    Each place is judged by the visits just before it and just after it, so that slow drift is no
    step, and a passing disturbance is two.
    """
    least = _LEAST_VISITS_AT_A_LEVEL
    places = np.arange(least, len(misses) - least + 1)
    if not len(places):
        return None
    starts = np.maximum(places - _VISITS_BESIDE_A_STEP, 0)
    stops = np.minimum(places + _VISITS_BESIDE_A_STEP, len(misses))
    # A running median of three keeps a lone outlier out of the means.
    padded = np.pad(misses, 1, mode="reflect")
    smooth = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    sums = np.append(0, smooth.cumsum())
    mean_before = (sums[places] - sums[starts]) / (places - starts)
    mean_after = (sums[stops] - sums[places]) / (stops - places)
    relative_error = np.sqrt(1 / (places - starts) + 1 / (stops - places))
    best = int(np.argmax(np.abs(mean_after - mean_before) / relative_error))

    before, after = misses[starts[best] : places[best]], misses[places[best] : stops[best]]
    step = abs(np.median(after) - np.median(before))
    deviations = np.append(before - np.median(before), after - np.median(after))
    standard_error = _SD_PER_MEDIAN_DEVIATION * np.median(np.abs(deviations)) * relative_error[best]
    is_step = step >= max(_LEAST_STEP, _LEAST_STEP_IN_STANDARD_ERRORS * standard_error)
    return int(places[best]) if is_step else None


class Pace:
    """How much slower than its table the device was at any moment of a build."""

    def __init__(self, fitted: Sequence[VisitRecord], periods: Periods, pace: Floats) -> None:
        """`pace` has an entry for each of the visits that the table is fitted to."""
        self.periods = periods
        self._times, self._pace = end_times(fitted), pace
        self.sd = float(pace[periods.of_visit == MAIN_PERIOD].std())
        """The standard deviation of the pace within the main period."""

    def is_known(self, records: Sequence[VisitRecord]) -> Flags:
        """Flags the visits whose period is certain, because no boundary lies right beside them."""
        before, after = self._periods_around(records)
        return np.asarray(before == after)

    def corrected_ms(self, records: Sequence[VisitRecord]) -> Floats:
        """Returns the latencies with all drift taken out."""
        return latencies(records) / np.interp(end_times(records), self._times, self._pace)

    def levelled_ms(self, records: Sequence[VisitRecord]) -> Floats:
        """Returns the latencies as they were measured, but corrected outside the main period."""
        before, after = self._periods_around(records)
        in_main_period = (before == MAIN_PERIOD) & (after == MAIN_PERIOD)
        return np.where(in_main_period, latencies(records), self.corrected_ms(records))

    def _periods_around(self, records: Sequence[VisitRecord]) -> tuple[Indices, Indices]:
        """Returns the periods of the fitted visits just before and just after each visit."""
        times, periods = end_times(records), self.periods.of_visit
        before = np.searchsorted(self._times, times, side="right") - 1
        after = np.searchsorted(self._times, times, side="left")
        return periods.take(before, mode="clip"), periods.take(after, mode="clip")
