"""Fits a block table to the visits in a build's log."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from latency_tables.base.arrays import Flags, Floats, Indices
from latency_tables.building.failed_nets import Failures, explain_failures
from latency_tables.building.pace import Pace, Periods, find_periods
from latency_tables.building.validation import Prices, Validator
from latency_tables.building.visit_log import VisitLog, VisitRecord, by_label, latencies
from latency_tables.building.work import Role
from latency_tables.fitting.gaussian import Matrix
from latency_tables.fitting.regression import MAX_EQUATIONS, Fit, Observations, fit_rows, fit_terms
from latency_tables.fitting.row_features import RowFeatures
from latency_tables.fitting.uncertainty import row_uncertainty
from latency_tables.network.graph import Counts
from latency_tables.protocol.target import Target
from latency_tables.spaces.counting import count_many
from latency_tables.tables.block_rows import BlockRows
from latency_tables.tables.block_table import Table
from latency_tables.tables.heading import Source

WHOLE_NET_ROLES: tuple[Role, ...] = ("fit", "reference", "test")

_CROWDED_TRUST = 0.1
_LEAST_LONE_VISITS = 10
_LEAST_FAILURES_TO_BLAME_A_ROW = 3
_POOR_PERCENT = 2.5


class BlockFit:
    """The regression of one log. Each part is computed when it is first needed."""

    def __init__(self, features: RowFeatures, log: VisitLog) -> None:
        self._features, self._log, self._space = features, log, features.layout.space
        self._row_of = {key: row for row, key in enumerate(features.layout.keys)}
        self.lone_visits = log.usable("lone", "earlier")
        held_out = log.times_tried("test")
        whole_nets = log.usable("fit", "reference", "reused")
        self.fitted = [visit for visit in whole_nets if visit.label not in held_out]
        """The visits to whole nets that the rows are fitted to."""
        self.usage = self._usage([visit.label for visit in self.fitted])

    @cached_property
    def lone_ms(self) -> Floats | None:
        """Each row's timing alone, with drift and noise taken out, and guessed where untimed."""
        visits = self.lone_visits
        if len(visits) < _LEAST_LONE_VISITS:
            return None
        identity = Matrix(sparse.eye_array(len(self._row_of)))
        usage = identity[[self._row_of[visit.label] for visit in visits]]
        sittings = self._log.sittings(visits)
        fit = fit_rows(self._features, _observations(visits, usage, sittings - sittings[-1]))
        if len(self._row_of) <= MAX_EQUATIONS:
            return fit.row_ms
        # The fit has not seen every visit of so large a space.
        return np.where(np.isnan(self._raw_lone_ms), fit.row_ms, self._raw_lone_ms)

    @cached_property
    def periods(self) -> Periods:
        """The periods of the fitted visits.

        They are found from the terms alone, which are too few to mistake a step for a row's cost.
        """
        terms = self._features.terms
        if self.lone_ms is not None:
            terms = np.column_stack([terms, self.lone_ms])
        columns, ms = self.usage @ terms, latencies(self.fitted)
        coefficients, _ = fit_terms(columns, ms, _trust(self.fitted))
        expected = np.maximum(columns @ coefficients, ms.min() / 2)
        return find_periods(self._log, self.fitted, np.log(ms / expected))

    @cached_property
    def fit(self) -> Fit:
        """The regression of the rows on the whole nets."""
        observations = _observations(self.fitted, self.usage, self.periods.of_visit)
        return fit_rows(self._features, observations, self.lone_ms)

    @cached_property
    def broken_rows(self) -> Flags:
        """Flags rows that failed alone, or that make every net with them fail, and never ran."""
        failures = self._usage(sorted(self._by_size.unexplained)).sum(axis=0)
        fails_nets = (failures >= _LEAST_FAILURES_TO_BLAME_A_ROW) & self._never_ran_in_a_net
        return np.asarray(self._failed_alone | fails_nets)

    @cached_property
    def failures(self) -> Failures:
        """The whole nets that failed, and the sizes above which others would."""
        unexplained = self._by_size.unexplained
        blamed = self._nets_with(self.broken_rows, sorted(unexplained))
        return replace(self._by_size, unexplained=unexplained - blamed)

    @cached_property
    def _by_size(self) -> Failures:
        """The failures as they look before any row but those that failed alone is blamed."""
        failed = self._log.failed_labels(*WHOLE_NET_ROLES)
        if not failed:
            return Failures()
        labels = list(self._log.times_tried(*WHOLE_NET_ROLES))
        sizes = count_many(self._space, self._space.encode(labels)).tolist()
        counts = dict(zip(labels, map(Counts._make, sizes), strict=True))
        unpriced = self._nets_with(self._failed_alone, labels)
        return explain_failures(counts, failed, unpriced, ("params", "macs", "peak_activations"))

    @cached_property
    def _failed_alone(self) -> Flags:
        rows = [self._row_of[key] for key in self._log.failed_labels("lone")]
        return np.asarray(np.isin(np.arange(len(self._row_of)), rows) & self._never_ran_in_a_net)

    @cached_property
    def _never_ran_in_a_net(self) -> Flags:
        visits = self._log.tried(*WHOLE_NET_ROLES, "reused")
        usage = self._usage(list({visit.label for visit in visits if visit.ms}))
        return np.asarray(usage.sum(axis=0) == 0)

    def _nets_with(self, rows: Flags, labels: list[str]) -> set[str]:
        """Returns those of the nets that hold any of the flagged rows."""
        return {labels[at] for at in np.flatnonzero(self._usage(labels) @ rows)}

    def table(self, target: Target) -> Table:
        """Returns the fitted rows as a validated table."""
        features, log = self._features, self._log
        measured = (self.usage.sum(axis=0) > 0) | ~np.isnan(self._raw_lone_ms)
        is_unknown = self.broken_rows | features.has_unseen_kernel(measured)
        validator = Validator(
            log=log,
            pace=Pace(self.fitted, self.periods, self.fit.pace),
            failures=self.failures,
            fitted=self.fitted,
            fitted_macs=self.usage @ features.macs,
            price=self._price,
            method="held-out nets",
            poor_percent=_POOR_PERCENT,
        )
        source = Source(
            kind="build",
            device_seconds=round(log.spent_s, 1),
            lone_visits=len(log.usable("lone")),
            reused_blocks=len(log.times_tried("earlier")),
            net_visits=len(log.usable("fit", "reference")),
            reused_results=len(log.usable("reused")),
            failed_visits=sum(not visit.ms for visit in log.own),
        )
        row_ms = np.where(is_unknown, np.nan, self.fit.row_ms)
        uncertainty = row_uncertainty(features, self.fit)
        rows = BlockRows.of(features.layout, row_ms, uncertainty, self._raw_lone_ms)
        return Table.new(validator.heading(target, source), rows)

    @cached_property
    def _raw_lone_ms(self) -> Floats:
        """The median of each row's own lone visits, or NaN if it has had none."""
        medians = np.full(len(self._row_of), np.nan)
        for key, visits in by_label(self.lone_visits).items():
            medians[self._row_of[key]] = np.median(latencies(visits))
        return medians

    def _price(self, labels: list[str]) -> Prices:
        """Prices the archs that have these labels, by the fitted rows and by the lone timings."""
        usage, lone_sum_ms = self._usage(labels), None
        if self.lone_ms is not None:
            is_untimed = np.isnan(self._raw_lone_ms)
            lone_sum_ms = usage @ np.where(is_untimed, self.lone_ms, self._raw_lone_ms)
        return Prices(
            ms=usage @ self.fit.row_ms,
            relative_sd=self.fit.relative_sd(usage),
            macs=usage @ self._features.macs,
            lone_sum_ms=lone_sum_ms,
        )

    def _usage(self, labels: list[str]) -> Matrix:
        return self._features.usage(self._space.encode(labels))


def _trust(visits: list[VisitRecord]) -> Floats:
    return np.where([visit.crowded for visit in visits], _CROWDED_TRUST, 1.0)


def _observations(visits: list[VisitRecord], usage: Matrix, periods: Indices) -> Observations:
    return Observations(usage, latencies(visits), _trust(visits), periods)
