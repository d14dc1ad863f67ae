"""The timings of one build so far, and the table they support."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from latency_tables.base.arrays import Floats
from latency_tables.fitting import judging
from latency_tables.fitting.model import Fit, Visits, fit_rows
from latency_tables.fitting.traits import Matrix, Traits
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import make_table

# A lone block is labelled by its key; the rest are whole nets, labelled by their text.
# "earlier" is a lone block and "reused" a net that other jobs timed; "profile" is by kernel.
Role = Literal["lone", "earlier", "fit", "reference", "reused", "test", "profile"]
BORROWED: tuple[Role, ...] = ("earlier", "reused")

_PAUSE_S = 120.0  # a longer gap starts a new sitting, which is levelled against the latest
_OWN_GAP_S = 1.5  # a shorter gap is this build's own planning and talk; a longer, another job
_CROWDED_TRUST = 0.1


class Timing(NamedTuple):
    role: Role
    label: str
    ms: float | None  # None where it failed
    at_s: float
    cost_s: float = 0.0
    crowded: bool = False
    error: str | None = None


class Evidence:
    def __init__(self, traits: Traits, timings: list[Timing]) -> None:
        self.traits, self.space = traits, traits.layout.space
        self.timings = sorted(timings, key=lambda timing: timing.at_s)
        idle = np.diff([t.at_s for t in self.timings]) - [t.cost_s for t in self.timings[1:]]
        self._sitting_starts = np.array([t.at_s for t in self.timings[1:]])[idle > _PAUSE_S]
        own = np.array([timing.role not in BORROWED for timing in self.timings[1:]], bool)
        self.overhead_s = float(idle[own & (idle > 0) & (idle < _OWN_GAP_S)].sum())
        self.tested = self.by_label("test")
        self.nets = [t for t in self.of("fit", "reference", "reused") if t.label not in self.tested]
        self._row_of = {key: row for row, key in enumerate(traits.layout.keys)}

    def of(self, *roles: Role) -> list[Timing]:
        """Those that succeeded. Disturbed ones count only where most were disturbed."""
        done = [timing for timing in self.timings if timing.role in roles and timing.ms]
        quiet = [timing for timing in done if not timing.crowded]
        return quiet if len(quiet) >= max(10, 0.4 * len(done)) else done

    def by_label(self, *roles: Role) -> dict[str, list[Timing]]:
        groups = defaultdict(list)
        for timing in self.of(*roles):
            groups[timing.label].append(timing)
        return dict(groups)

    def sitting(self, timings: list[Timing]) -> NDArray[np.intp]:
        return np.searchsorted(self._sitting_starts, [t.at_s for t in timings], side="right")

    def usage(self, labels: list[str]) -> Matrix:
        return self.traits.usage(self.space.encode(labels))

    def _visits(self, timings: list[Timing], usage: Matrix) -> Visits:
        ms = np.array([timing.ms for timing in timings], dtype=float)
        trust = np.where([timing.crowded for timing in timings], _CROWDED_TRUST, 1.0)
        return Visits(usage, ms, trust, self.sitting(timings))

    @cached_property
    def visits(self) -> Visits:
        return self._visits(self.nets, self.usage([timing.label for timing in self.nets]))

    @cached_property
    def _lone(self) -> Visits:
        timings = self.of("lone", "earlier")
        alone = Matrix(sparse.eye_array(len(self._row_of)))
        return self._visits(timings, alone[[self._row_of[timing.label] for timing in timings]])

    @cached_property
    def broken(self) -> NDArray[np.bool_]:
        """Rows that failed alone and have never been seen to run."""
        failed = [self._row_of[t.label] for t in self.timings if t.role == "lone" and not t.ms]
        broken: NDArray[np.bool_] = np.isin(np.arange(len(self._row_of)), failed) & ~self._ran
        return broken

    @cached_property
    def _ran(self) -> NDArray[np.bool_]:
        ran: NDArray[np.bool_] = self._lone.usage.sum(axis=0) + self.visits.usage.sum(axis=0) > 0
        return ran

    def fit_lone(self) -> Floats | None:
        """Lone timings with drift and noise taken out, and filled in for rows not timed."""
        return fit_rows(self.traits, self._lone).row_ms if len(self._lone.ms) >= 10 else None

    def fit(self, lone_ms: Floats | None) -> Fit:
        return fit_rows(self.traits, self.visits, lone_ms)

    def table(self, lone_ms: Floats | None, target: dict[str, Any] | None) -> Table:
        traits, fit = self.traits, self.fit(lone_ms)
        times, sittings = [timing.at_s for timing in self.nets], self.visits.sitting

        def levelled(timings: list[Timing]) -> tuple[Floats, Floats]:
            """As measured, but for earlier sittings' pace; and with all drift taken out."""
            ms = np.array([timing.ms for timing in timings], dtype=float)
            steady = ms / np.interp([timing.at_s for timing in timings], times, fit.pace)
            return np.where(self.sitting(timings) == sittings[-1], ms, steady), steady

        raw, steady = zip(*map(levelled, self.tested.values()), strict=True)
        measured, corrected = (np.array([np.median(v) for v in each]) for each in (raw, steady))
        usage = self.usage(list(self.tested))
        predicted = usage @ fit.row_ms
        doubt = (usage @ fit.draws).std(axis=1) / predicted
        by_macs = usage @ judging.macs_line(traits, self.visits)
        held = judging.HeldOut(list(self.tested), measured, predicted, doubt, by_macs)
        pairs = np.array([visits[:2] for visits in steady if len(visits) > 1]).reshape(-1, 2)

        timed_alone = np.full(len(self._row_of), np.nan)
        for key, timings in self.by_label("lone", "earlier").items():
            timed_alone[self._row_of[key]] = np.median([timing.ms or 0 for timing in timings])
        lone_sum = (
            None if lone_ms is None else np.where(np.isnan(timed_alone), lone_ms, timed_alone)
        )
        error = judging.summary(
            held,
            "held-out nets",
            drift_corrected_percent=judging.mean_error(predicted, corrected),
            lone_sum_percent=None
            if lone_sum is None
            else judging.mean_error(usage @ lone_sum, measured),
            noise_percent=judging.mean_error(pairs[:, 0], pairs[:, 1]) if len(pairs) else None,
            drift_percent=round(
                100 * (wander := float(fit.pace[sittings == sittings[-1]].std())), 3
            ),
        )
        source = {
            "kind": "build",
            "device_seconds": round(sum(timing.cost_s for timing in self.timings), 1),
            "lone_visits": len(self.of("lone")),
            "reused_blocks": len(self.by_label("earlier")),
            "net_visits": len(self.of("fit", "reference")),
            "reused_results": len(self.of("reused")),
            "failed_visits": sum(not timing.ms for timing in self.timings),
        }
        return make_table(
            traits.layout,
            np.where(self.broken | traits.unseen(self._ran), np.nan, fit.row_ms),
            source,
            target=target,
            error=error,
            spread=judging.calibrated(traits, fit, replace(held, measured_ms=corrected), wander),
            lone_ms=timed_alone,
            references=[
                {"arch": label, "latency_ms": float(np.median(levelled(timings)[1]))}
                for label, timings in self.by_label("reference").items()
            ],
            test=held.listed(),
        )
