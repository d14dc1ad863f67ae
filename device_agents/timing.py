"""The one timing loop."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from latency_tables.errors import DeviceUnavailableError

Run = Callable[[], float]  # runs the model once and returns the milliseconds it took

_PATIENCE_S = 2.0  # after this, a device that is still taken counts as away
_CROWDED_PATIENCE_S = 0.15  # after this, a crowded core is accepted, and the visit says so


class Effort(NamedTuple):
    """Short on purpose: visits differ far more than the runs of one visit do."""

    warmup_runs: int = 1
    warmup_ms: float = 0.5
    runs: int = 3
    run_ms: float = 1.5
    max_runs: int = 50


class Watch(Protocol):
    """Judges each run by what else the hardware was doing, never by the time it took."""

    def taken(self, run_ms: float) -> str | None:
        """Why the run since the last call was not ours alone, if it was not."""

    def crowded(self) -> bool:
        """Whether the core is being slowed right now, as by its other hardware thread."""

    def settle(self) -> None:
        """Looks briefly for a quieter moment or core."""


class Timings(NamedTuple):
    samples_ms: list[float]
    discarded: int
    crowded: bool


def clocked(call: Callable[[], object], clock: Callable[[], int] = time.perf_counter_ns) -> Run:
    def run() -> float:
        start = clock()
        call()
        return (clock() - start) / 1e6

    return run


def time_runs(
    run: Run,
    effort: Effort,
    watch: Watch,
    own_clock: Callable[[], float] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Timings:
    """Warms up, then runs until it has enough samples that nothing disturbed.

    `own_clock` stands still while other processes have the core. Where one thread does all the
    work, it gives second-rate samples on a machine that is never free.
    """

    def enough(samples: list[float], runs: int, total_ms: float) -> bool:
        filled = sum(samples) >= total_ms or len(samples) >= effort.max_runs
        return len(samples) >= runs and filled

    if watch.crowded():
        watch.settle()
    warmups: list[float] = []
    while not enough(warmups, effort.warmup_runs, effort.warmup_ms):
        warmups.append(run())

    quiet: list[float] = []
    usable: list[float] = []
    runs, lost_s = 0, 0.0
    watch.taken(0)
    was_crowded = watch.crowded()
    while not enough(quiet, effort.runs, effort.run_ms):
        began, own_began = clock(), own_clock() if own_clock else 0.0
        run_ms = run()
        own_ms = (own_clock() - own_began) * 1000 if own_clock else 0.0
        runs += 1
        cause, is_crowded = watch.taken(run_ms), watch.crowded()
        if not cause or own_ms:
            usable.append(min(own_ms, run_ms) if cause else run_ms)
        if not (cause or was_crowded or is_crowded):
            quiet.append(run_ms)
            continue
        if is_crowded:
            watch.settle()
            is_crowded = watch.crowded()
            watch.taken(0)
        was_crowded = is_crowded
        lost_s += clock() - began
        if lost_s > _CROWDED_PATIENCE_S and len(usable) >= effort.runs:
            best = quiet if len(quiet) > 1 else usable
            return Timings(best, runs - len(best), crowded=best is usable)
        if cause and lost_s > _PATIENCE_S and runs - len(usable) > 3 * effort.runs:
            raise DeviceUnavailableError(cause)
    return Timings(quiet, runs - len(quiet), crowded=False)
