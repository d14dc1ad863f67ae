"""A kernel table's build: which random nets to visit, and the table that their timings support."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.building.block_build import Round, Work, mean_cost, require_mostly_working
from latency_tables.building.evidence import Role, Timing
from latency_tables.building.random_nets import for_target
from latency_tables.errors import MeasurementError
from latency_tables.fitting import judging
from latency_tables.kernels import learning
from latency_tables.kernels.features import MACS
from latency_tables.kernels.fusion import Rules
from latency_tables.kernels.levelling import fit_level, shares_ms
from latency_tables.kernels.observing import Profile, observe
from latency_tables.models.graph import ModelGraph
from latency_tables.models.loading import graph_of
from latency_tables.protocol import messages
from latency_tables.tables.file import make_kernel_table
from latency_tables.tables.kernel_table import KernelTable, Pricer

DEFAULT_SECONDS = 300.0
_PILOT = 12
_LEAST_PROFILES, _MOST_PROFILES = 60, 6000
_TESTS_PER_PROFILE, _TEST_VISITS, _MIN_TESTS = 0.04, 3, 12
_REFERENCES, _REFERENCE_EVERY = 10, 16
_POOR_PERCENT = 6.0


class KernelPlanner:
    def __init__(self, target: dict[str, Any], seconds: float | None, seed: int) -> None:
        self._target, self._budget_s, self._seed = target, seconds or DEFAULT_SECONDS, seed
        self._format = str(messages.model_format(target))

    def next_round(self, timings: list[Timing]) -> Round:
        require_mostly_working(timings)
        asked = Counter(timing.role for timing in timings)
        count = _PILOT
        if timings:
            left_s = self._budget_s - sum(timing.cost_s for timing in timings)
            each_s = mean_cost(timings) * len(timings) / asked["profile"]
            # Rounds shrink, so that the last one ends near the budget whatever the pace does.
            share = 1 if left_s < 0.15 * self._budget_s else 0.7
            count = int(share * left_s / each_s) if left_s > 0.03 * self._budget_s else 0
            count = min(count, 12 * asked["profile"], _MOST_PROFILES - asked["profile"])
            count = max(count, _LEAST_PROFILES - asked["profile"])
        if count <= 0:
            return Round([], self._budget_s)
        total = asked["profile"] + count
        tests = max(int(_TESTS_PER_PROFILE * total), min(_MIN_TESTS, total // 3))
        work = [self._work("profile", at) for at in range(asked["profile"], total)]
        work += [self._work("test", at) for at in range(asked["test"] // 3, tests)] * _TEST_VISITS
        visits = range(asked["reference"], max(total // _REFERENCE_EVERY, _REFERENCES))
        work += [self._work("reference", at % _REFERENCES) for at in visits]
        order = np.random.default_rng([self._seed, total]).permutation(len(work))
        return Round([work[at] for at in order], self._budget_s)

    def _work(self, role: Role, number: int) -> Work:
        return Work(role, f"{self._seed}-{role}-{number}", {"random": True})

    def _graph(self, label: str) -> ModelGraph:
        batch, precision = self._target["batch"], self._target["precision"]
        return graph_of(for_target(label, self._target), self._format, batch, precision)

    def table(self, timings: list[Timing], profiles: list[tuple[str, Profile]]) -> KernelTable:
        timed = {t.label: t for t in timings if t.ms and t.role == "profile"}
        quiet = [each for each in profiles if not timed[each[0]].crowded]
        profiles = quiet if len(quiet) > 0.4 * len(profiles) else profiles
        observed = [observe(self._graph(label), profile) for label, profile in profiles]
        total_ms, times = np.array([(timed[n].ms, timed[n].at_s) for n, _ in profiles], float).T
        references = _by_label(timings, "reference")
        level = fit_level(observed, total_ms)
        shares = [shares_ms(*each, level) for each in zip(observed, total_ms, strict=True)]
        repeats = (np.log([t.ms or 1 for t in each]) for each in references.values())
        noise = float(np.abs(np.concatenate([[0], *map(np.diff, repeats)])).mean())
        rows, pace = learning.learn_costs([net.kernels for net in observed], shares, noise)
        pricer = Pricer(rules := Rules(learning.learn_rules(observed)), rows)

        def steady(visits: list[Timing]) -> Floats:
            then = np.interp([timing.at_s for timing in visits], times, pace)
            return np.asarray(np.array([timing.ms for timing in visits], float) / then)

        tested = _by_label(timings, "test")
        nets = {label: pricer.kernels(self._graph(label))[1] for label in tested}
        prices = {label: pricer.price(net) for label, net in nets.items()}
        tested = {label: each for label, each in tested.items() if not prices[label].missing}
        if len(tested) < 3:
            raise MeasurementError("too few kernels were seen to price whole nets; raise --seconds")
        measured = np.array([np.median([t.ms or 0 for t in visits]) for visits in tested.values()])
        corrected = np.array([np.median(steady(visits)) for visits in tested.values()])
        predicted = np.array([prices[label].ms.sum() for label in tested])
        doubt = np.array([prices[label].doubt_ms(nets[label]) for label in tested]) / predicted
        macs = [np.nansum(net.kernels.features[:, MACS]) for net in observed]
        line = np.polyfit(macs, total_ms, 1, w=1 / total_ms)
        by_macs = np.polyval(line, [nets[label].features[:, MACS].sum() for label in tested])
        held = judging.HeldOut(list(tested), measured, predicted, doubt, by_macs)
        pairs = np.array([steady(v[:2]) for v in tested.values() if len(v) > 1]).reshape(-1, 2)
        relative, reach = judging.interval(replace(held, measured_ms=corrected), float(pace.std()))
        error = judging.summary(
            held,
            "held-out random nets",
            _POOR_PERCENT,
            drift_corrected_percent=judging.mean_error(predicted, corrected),
            noise_percent=judging.mean_error(*pairs.T) if len(pairs) else None,
            drift_percent=round(100 * float(pace.std()), 3),
        )
        content = {
            "target": self._target,
            "source": {
                "kind": "build",
                "device_seconds": round(sum(timing.cost_s for timing in timings), 1),
                "profiled_nets": len(observed),
                "kernels": sum(len(net.ms) for net in observed),
                "failed_visits": sum(not timing.ms for timing in timings),
            },
            "error": error,
            "interval": {"relative": relative, "reach": reach},
            "model_format": self._format,
            "level": level | {"call_ms": float(np.nanquantile(np.concatenate(shares), 0.05))},
            "rules": rules.by_kind,
            "exceptions": {},
            "rows": rows,
            "references": [
                {
                    "arch": label,
                    "latency_ms": float(np.median(steady(visits))),
                    "network": for_target(label, self._target).describe(),
                }
                for label, visits in references.items()
            ],
            "test": held.listed(),
        }
        return make_kernel_table(content)


def _by_label(timings: list[Timing], role: Role) -> dict[str, list[Timing]]:
    groups = defaultdict(list)
    for timing in timings:
        if timing.ms and timing.role == role:
            groups[timing.label].append(timing)
    return groups
