"""Notices when something else takes or slows the core that is measuring."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

_HARMLESS_WAIT = 0.02  # of a run's time
_CROWDED = 1.15  # a busy sibling thread slows the pulse by about half; the clock wanders far less
_SETTLE_S = 0.01
_MEMORY = 600  # visits that the quiet pulse is drawn from


def _pulse_ns() -> int:
    """Times a few microseconds of interpreter work, which needs the core but no memory."""
    fastest = sys.maxsize
    for _ in range(2):
        start = time.perf_counter_ns()
        sum(range(300, 1300))
        fastest = min(fastest, time.perf_counter_ns() - start)
    return fastest


class CoreWatch:
    """A virtual machine cannot see its neighbours, but a fixed piece of work can feel them."""

    def __init__(self, may_move: bool, hindrance: Callable[[], str | None]) -> None:
        self._hindrance = hindrance
        self._cores = (
            sorted(os.sched_getaffinity(0)) if may_move and sys.platform == "linux" else []
        )
        self._history: deque[int] = deque(maxlen=_MEMORY)
        self._pulses: list[int] = []
        self._schedstats: list[int] = []
        self._waited_ms = 0.0
        self._quiet_ns = min(_pulse_ns() for _ in range(200))

    @contextmanager
    def visit(self) -> Iterator[None]:
        self._pulses = []
        with ExitStack() as stack:
            # Linux counts the time each thread was ready to run but kept waiting.
            self._schedstats = []
            for path in Path("/proc/self/task").glob("*/schedstat"):
                with suppress(OSError):  # the thread has ended
                    self._schedstats.append(stack.enter_context(path.open("rb", 0)).fileno())
            yield
        self._history.append(min(self._pulses))
        self._quiet_ns = sorted(self._history)[len(self._history) // 10]

    @property
    def pulse_us(self) -> float:
        return median(self._pulses) / 1000

    def taken(self, run_ms: float) -> str | None:
        before, self._waited_ms = self._waited_ms, 0.0
        for file in self._schedstats:
            with suppress(OSError):
                self._waited_ms += int(os.pread(file, 128, 0).split()[1]) / 1e6
        if self._waited_ms - before > _HARMLESS_WAIT * run_ms:
            return "other processes keep taking the CPU"
        return self._hindrance()

    def crowded(self) -> bool:
        self._pulses.append(_pulse_ns())
        return self._pulses[-1] > _CROWDED * self._quiet_ns

    def settle(self) -> None:
        deadline = time.monotonic() + _SETTLE_S
        home = psutil.Process().cpu_num() if len(self._cores) > 1 else None
        turn = 0
        while time.monotonic() < deadline:
            if all(_pulse_ns() <= _CROWDED * self._quiet_ns for _ in range(8)):
                return
            if home is not None:
                turn += 1
                self._move(self._cores[(self._cores.index(home) + turn) % len(self._cores)])
        if home is not None:  # the last core tried may be a slower kind
            self._move(home)

    def _move(self, core: int) -> None:
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, self._cores)
