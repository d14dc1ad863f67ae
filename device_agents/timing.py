"""The one timing loop, which every runtime that computes in this process goes through."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from latency_tables.errors import DeviceUnavailableError

Run = Callable[[], float]
"""Runs a model once, and returns the milliseconds that it took."""

Clock = Callable[[], float]
"""Returns a time in seconds."""

# After losing this long to disturbed runs, the loop settles for them, and says so.
_CROWDED_PATIENCE_S = 0.15
# After losing this long with nothing usable, and this many runs for each one that it needs, the
# loop counts the device as away.
_TAKEN_PATIENCE_S = 2.0
_TAKEN_RUNS_PER_SAMPLE = 3


class Effort(NamedTuple):
    """How long a visit warms up and measures. Each phase needs both its runs and its time.

    The defaults are short on purpose, since visits differ far more than the runs of one visit do.
    """

    warmup_runs: int = 1
    warmup_ms: float = 0.5
    runs: int = 3
    run_ms: float = 1.5
    max_runs: int = 50
    """This many runs end a phase even if they have not filled its time."""

    def is_warm(self, warmups_ms: Sequence[float]) -> bool:
        """Returns whether these runs are warm-up enough."""
        return self._suffices(warmups_ms, self.warmup_runs, self.warmup_ms)

    def is_measured(self, samples_ms: Sequence[float]) -> bool:
        """Returns whether these samples are enough for a visit."""
        return self._suffices(samples_ms, self.runs, self.run_ms)

    def _suffices(self, times_ms: Sequence[float], least_runs: int, least_ms: float) -> bool:
        is_filled = sum(times_ms) >= least_ms or len(times_ms) >= self.max_runs
        return len(times_ms) >= least_runs and is_filled


class Watch(Protocol):
    """Judges each run by what else the hardware was doing, and never by the time that it took."""

    def taken(self, run_ms: float) -> str | None:
        """Returns why the hardware was not ours alone since the last call, or None if it was."""

    def crowded(self) -> bool:
        """Returns whether the core is being slowed right now, as by its other hardware thread."""

    def settle(self) -> None:
        """Looks briefly for a quieter moment or core."""


class Timings(NamedTuple):
    """The result of the timing loop."""

    samples_ms: list[float]
    kept_runs: list[int]
    """The run that gave each sample. Runs are numbered from 0, warm-up included."""
    discarded: int
    """How many runs after the warm-up were thrown away."""
    crowded: bool
    """Whether the samples are of disturbed runs, because too few were quiet."""


def clocked(call: Callable[[], object], clock: Callable[[], int] = time.perf_counter_ns) -> Run:
    """Returns a `Run` that times a call, which must not return before its work is done."""

    def run() -> float:
        start_ns = clock()
        call()
        return (clock() - start_ns) / 1e6

    return run


def time_runs(
    run: Run,
    effort: Effort,
    watch: Watch,
    cpu_clock: Clock | None = None,
    clock: Clock = time.perf_counter,
) -> Timings:
    """Warms up, and then runs until it has enough samples that nothing disturbed.

    If quiet runs do not come, it returns disturbed ones, marked as crowded. A run during which
    another process had the core is no use even for that, unless there is a `cpu_clock`, which
    stands still meanwhile. Pass one only where a single thread does all the work. With no usable
    runs at all, it raises DeviceUnavailableError.
    """
    first_run = _warm_up(run, effort, watch)
    quiet_ms: dict[int, float] = {}  # Both are by the run's number.
    usable_ms: dict[int, float] = {}
    runs, lost_s = 0, 0.0
    watch.taken(0)  # What happened before now does not count.
    was_crowded = watch.crowded()
    while not effort.is_measured(list(quiet_ms.values())):
        began_s, number = clock(), first_run + runs
        run_ms, cpu_ms = _run_once(run, cpu_clock)
        runs += 1
        taken_by, is_crowded = watch.taken(run_ms), watch.crowded()
        if not taken_by:
            usable_ms[number] = run_ms
        elif cpu_ms:
            usable_ms[number] = min(cpu_ms, run_ms)
        if not (taken_by or was_crowded or is_crowded):
            quiet_ms[number] = run_ms
            continue

        if is_crowded:
            watch.settle()
            is_crowded = watch.crowded()
            watch.taken(0)
        was_crowded = is_crowded
        lost_s += clock() - began_s
        if lost_s > _CROWDED_PATIENCE_S and len(usable_ms) >= effort.runs:
            if len(quiet_ms) > 1:
                break
            return _timings(usable_ms, runs, crowded=True)
        is_hopeless = runs - len(usable_ms) > _TAKEN_RUNS_PER_SAMPLE * effort.runs
        if taken_by and is_hopeless and lost_s > _TAKEN_PATIENCE_S:
            raise DeviceUnavailableError(taken_by)
    return _timings(quiet_ms, runs, crowded=False)


def _warm_up(run: Run, effort: Effort, watch: Watch) -> int:
    """Warms up, on a quiet core if there is one, and returns how many runs that took."""
    if watch.crowded():
        watch.settle()
    warmups_ms: list[float] = []
    while not effort.is_warm(warmups_ms):
        warmups_ms.append(run())
    return len(warmups_ms)


def _run_once(run: Run, cpu_clock: Clock | None) -> tuple[float, float | None]:
    """Returns a run's own milliseconds, and those of the CPU clock if there is one."""
    if cpu_clock is None:
        return run(), None
    began_s = cpu_clock()
    run_ms = run()
    return run_ms, (cpu_clock() - began_s) * 1000


def _timings(kept_ms: dict[int, float], runs: int, crowded: bool) -> Timings:
    return Timings(list(kept_ms.values()), list(kept_ms), runs - len(kept_ms), crowded)
