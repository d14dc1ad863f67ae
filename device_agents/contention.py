"""Three ways to notice that other processes took CPU time from a run, and the choice of one."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from device_agents import host
from device_agents.timing import Clock

_THREADS_FOLDER = Path("/proc/self/task")
_HARMLESS_SHARE = 0.02  # A run may lose this much of its time to others.
_CLOCK_SKEW_MS = 0.02  # Two clocks cannot be read at the same instant.
_LOAD_WINDOW_S = 0.25  # This spans enough of Windows's ticks of 15.6 ms to tell a load.
_HARMLESS_LOAD = 0.5  # Others may use this much of a core beyond those that we leave free.


class Contention:
    """Tells whether other processes took the CPU from this one."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the runs of one model, once it is loaded."""
        yield

    def took_from(self, run_ms: float) -> bool:
        """Returns whether others took enough, since the last call, to spoil a run this long."""
        raise NotImplementedError


class SchedulerWaits(Contention):
    """Reads how long each thread was ready to run but kept waiting. Only Linux counts that."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._waited_ms = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keeps each thread's statistics open, so that reading them between runs is quick."""
        with ExitStack() as files:
            self._descriptors = []
            for path in _THREADS_FOLDER.glob("*/schedstat"):
                with suppress(OSError):  # The thread has ended.
                    self._descriptors.append(files.enter_context(path.open("rb", 0)).fileno())
            yield

    def took_from(self, run_ms: float) -> bool:
        before_ms, self._waited_ms = self._waited_ms, 0.0
        for descriptor in self._descriptors:
            with suppress(OSError):
                _running_ns, waiting_ns, *_ = os.pread(descriptor, 128, 0).split()
                self._waited_ms += int(waiting_ns) / 1e6
        return self._waited_ms - before_ms > _HARMLESS_SHARE * run_ms


class CpuTimeShortfall(Contention):
    """Compares CPU time with wall time, which agree while a single busy thread has its core."""

    def __init__(
        self, clock: Clock = time.perf_counter, cpu_clock: Clock = time.process_time
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self._shortfall_ms = 0.0

    def took_from(self, run_ms: float) -> bool:
        before_ms = self._shortfall_ms
        self._shortfall_ms = (self._clock() - self._cpu_clock()) * 1000
        return self._shortfall_ms - before_ms > _HARMLESS_SHARE * run_ms + _CLOCK_SKEW_MS


class _LoadReading(NamedTuple):
    """The clocks at one moment. Two readings show how much other programs have run."""

    wall_s: float
    ours_or_idle_s: float
    """The time that the cores have spent idle, plus this process's CPU time."""


class MachineLoad(Contention):
    """Notices when others have lately used more of our cores than our threads leave free.

    This is the coarsest way, but it works with any number of threads and with a coarse CPU clock.
    """

    def __init__(
        self,
        cores: Sequence[int],
        threads: int,
        clock: Clock = time.perf_counter,
        cpu_clock: Clock = time.process_time,
    ) -> None:
        self._cores, self._threads = cores, threads
        self._clock, self._cpu_clock = clock, cpu_clock
        self._last = self._read()
        self._is_overloaded = False

    def _read(self) -> _LoadReading:
        by_core = psutil.cpu_times(percpu=True)
        idle_s = sum(times.idle for core, times in enumerate(by_core) if core in self._cores)
        return _LoadReading(self._clock(), idle_s + self._cpu_clock())

    def took_from(self, run_ms: float) -> bool:
        if self._clock() - self._last.wall_s >= _LOAD_WINDOW_S:
            before, self._last = self._last, self._read()
            available_s = self._last.ours_or_idle_s - before.ours_or_idle_s
            available_cores = available_s / (self._last.wall_s - before.wall_s)
            self._is_overloaded = available_cores < self._threads - _HARMLESS_LOAD
        return self._is_overloaded


def best_contention(threads: int, has_cpu_clock: bool) -> Contention:
    """Returns the most exact way that this system has.

    `has_cpu_clock` says that one thread does all the work, and that its CPU time is finely counted.
    """
    if any(_THREADS_FOLDER.glob("*/schedstat")):
        return SchedulerWaits()
    if has_cpu_clock:
        return CpuTimeShortfall()
    return MachineLoad(host.allowed_cores(), threads)
