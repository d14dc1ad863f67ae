"""Builds a kernel table: it profiles random nets, and learns their fusions and their costs."""

from functools import partial

import numpy as np
from scipy import ndimage

from latency_tables.base.arrays import Floats
from latency_tables.base.typed_json import to_json
from latency_tables.building.build import Round, shuffled
from latency_tables.building.failures import Failures, explain_failures
from latency_tables.building.pace import Pace, Periods, find_periods
from latency_tables.building.random_nets import random_net_for
from latency_tables.building.validation import Prices, Validator
from latency_tables.building.visit_log import VisitLog, by_label, latencies
from latency_tables.building.work import RandomNetSubject, Role, Work
from latency_tables.fitting.drift import MAIN_PERIOD
from latency_tables.kernels import learning
from latency_tables.kernels.features import MACS
from latency_tables.kernels.fusion import Rules
from latency_tables.kernels.levelling import fit_level, shares_ms
from latency_tables.kernels.observing import observe
from latency_tables.kernels.pricing import KernelRows, Pricer
from latency_tables.models.graph import ModelGraph
from latency_tables.models.loading import graph_of
from latency_tables.protocol.target import Target
from latency_tables.tables.heading import Source
from latency_tables.tables.kernel_table import KernelTable

DEFAULT_SECONDS = 300.0
LEAST_VISITS = 106  # These are the least profiles, with their held-out and reference visits.

_ROLES: tuple[Role, ...] = ("profile", "test", "reference")
_PILOT_PROFILES, _LEAST_PROFILES, _MOST_PROFILES = 12, 60, 6000
_TEST_NETS_PER_PROFILE, _TEST_VISITS, _LEAST_TEST_NETS = 0.04, 3, 12
_REFERENCE_NETS, _PROFILES_PER_REFERENCE = 10, 16
_PACE_WINDOW = 41  # The pace at a visit is the median over this many visits around it.
_POOR_PERCENT = 6.0


class KernelBuild:
    """Builds the kernel table of a target that runs model files and can time their kernels."""

    def __init__(self, target: Target, seconds: float | None, seed: int) -> None:
        assert target.abilities.model_format
        self._target, self._format = target, target.abilities.model_format
        self._budget_s, self._seed = seconds or DEFAULT_SECONDS, seed

    def next_round(self, log: VisitLog) -> Round:
        log.require_mostly_working()
        profiled = len(log.tried("profile"))
        if not profiled:
            return Round(self._work_up_to(log, _PILOT_PROFILES), None)
        # This includes each profile's share of the held-out and reference visits.
        profile_s = log.mean_cost_s(*_ROLES) * len(log.own) / profiled
        left_s = self._budget_s - log.spent_s
        # Rounds shrink, so that the last one ends near the budget whatever the pace does.
        share = 1 if left_s < 0.15 * self._budget_s else 0.7
        count = int(share * left_s / profile_s) if left_s > 0.03 * self._budget_s else 0
        count = min(count, 12 * profiled, _MOST_PROFILES - profiled)
        count = max(count, _LEAST_PROFILES - profiled)
        work = self._work_up_to(log, profiled + count) if count > 0 else []
        return Round(work, max(self._budget_s, log.spent_s + len(work) * log.mean_cost_s(*_ROLES)))

    def _work_up_to(self, log: VisitLog, profiles: int) -> list[Work]:
        """Returns the visits that bring the log to so many profiles, and others in proportion."""
        tests = max(int(_TEST_NETS_PER_PROFILE * profiles), min(_LEAST_TEST_NETS, profiles // 3))
        references = max(profiles // _PROFILES_PER_REFERENCE, _REFERENCE_NETS)
        new_profiles = range(len(log.tried("profile")), profiles)
        new_tests = range(len(log.tried("test")) // _TEST_VISITS, tests)
        new_references = range(len(log.tried("reference")), references)
        work = [self._work("profile", number) for number in new_profiles]
        work += [self._work("test", number) for number in new_tests] * _TEST_VISITS
        work += [self._work("reference", number % _REFERENCE_NETS) for number in new_references]
        return shuffled(work, np.random.default_rng([self._seed, profiles]))

    def _work(self, role: Role, number: int) -> Work:
        return Work(role, f"{self._seed}-{role}-{number}", RandomNetSubject())

    def table(self, log: VisitLog) -> KernelTable:
        profiles = log.usable("profile")
        observed = [observe(self._graph(visit.label), visit.kernels) for visit in profiles]
        total_ms = latencies(profiles)
        level = fit_level(observed, total_ms)
        shares = [shares_ms(net, ms, level) for net, ms in zip(observed, total_ms, strict=True)]

        samples = learning.CostSamples([net.kernels for net in observed], shares)
        periods = find_periods(log, profiles, samples.log_misses)
        log_pace = _log_pace(samples.log_misses, periods)
        body = KernelRows(
            model_format=self._format,
            level=level | {"call_ms": float(np.nanquantile(np.concatenate(shares), 0.05))},
            rules=learning.learn_rules(observed),
            exceptions={},
            rows=samples.learn_costs(log_pace, _repeat_noise(log)),
        )
        validator = Validator(
            log=log,
            pace=Pace(profiles, periods, np.exp(log_pace)),
            failures=self._failures(log),
            fitted=profiles,
            fitted_macs=np.array([np.nansum(net.kernels.features[:, MACS]) for net in observed]),
            price=partial(self._price, Pricer(Rules(body.rules), body.rows)),
            method="held-out random nets",
            poor_percent=_POOR_PERCENT,
        )
        source = Source(
            kind="build",
            device_seconds=round(log.spent_s, 1),
            profiled_nets=len(observed),
            kernels=sum(len(net.ms) for net in observed),
            failed_visits=sum(not visit.ms for visit in log.own),
        )
        heading = validator.heading(
            self._target,
            source,
            lambda label: to_json(random_net_for(label, self._target).describe()),
        )
        return KernelTable.new(heading, body)

    def _price(self, pricer: Pricer, labels: list[str]) -> Prices:
        ms, sd_ms, macs = np.empty((3, len(labels)))
        for at, label in enumerate(labels):
            _, kernels = pricer.kernels(self._graph(label))
            priced = pricer.price(kernels)
            ms[at], sd_ms[at] = priced.ms.sum(), priced.doubt_ms(kernels)
            macs[at] = kernels.features[:, MACS].sum()
        return Prices(ms=ms, relative_sd=sd_ms / ms, macs=macs)

    def _failures(self, log: VisitLog) -> Failures:
        failed = log.failed_labels(*_ROLES)
        if not failed:
            return Failures()
        labels = log.times_tried(*_ROLES)
        counts = {label: random_net_for(label, self._target).counts for label in labels}
        return explain_failures(counts, failed, set(), ("params", "macs"))

    def _graph(self, label: str) -> ModelGraph:
        target = self._target
        return graph_of(random_net_for(label, target), self._format, target.batch, target.precision)


def _log_pace(log_misses: Floats, periods: Periods) -> Floats:
    """Smooths the misses of a rough fit within each period, and centres them on the main one."""
    smoothed = np.empty(len(log_misses))
    for period in np.unique(periods.of_visit):
        visits = np.flatnonzero(periods.of_visit == period)
        window = min(_PACE_WINDOW, len(visits))
        smoothed[visits] = ndimage.median_filter(log_misses[visits], window, mode="mirror")
    return np.asarray(smoothed - np.median(smoothed[periods.of_visit == MAIN_PERIOD]))


def _repeat_noise(log: VisitLog) -> float:
    """Returns the mean relative difference between successive visits to one reference net."""
    repeats = by_label(log.usable("reference")).values()
    differences = [np.diff(np.log(latencies(visits))) for visits in repeats]
    return float(np.abs(np.concatenate([[0], *differences])).mean())
