"""Notices when something else takes or slows the core that is measuring."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

import psutil

from device_agents.contention import Contention

# A busy sibling thread slows the pulse by about half, and the clock speed wanders far less.
_CROWDED_SLOWDOWN = 1.15
_SETTLE_S = 0.01  # The watch looks this long for a quiet core.
_SETTLED_PULSES = 8  # A core is quiet once this many pulses in a row are.
_FIRST_PULSES = 200  # The fastest of these is the quiet pulse until there have been visits.
_REMEMBERED_VISITS = 600
_QUIET_QUANTILE = 0.1  # The quiet pulse is this quantile of the visits' fastest pulses.


def _pulse_ns() -> int:
    """Times a few microseconds of interpreter work, which needs the core but no memory."""
    fastest_ns = sys.maxsize
    for _ in range(2):
        start_ns = time.perf_counter_ns()
        sum(range(300, 1300))
        fastest_ns = min(fastest_ns, time.perf_counter_ns() - start_ns)
    return fastest_ns


class CoreWatch:
    """The `Watch` of the timing loop on real hardware.

    The system can tell when another process takes the core. It cannot tell when a neighbouring
    virtual machine slows the core through its other hardware thread. So between runs the watch
    times a fixed piece of work, the pulse, and compares it with the pulse of quiet moments.

    With `may_move`, it may move the calling thread to a quieter core. `hindrance` returns any
    further reason to distrust a run, such as a throttled GPU.
    """

    def __init__(
        self, contention: Contention, may_move: bool, hindrance: Callable[[], str | None]
    ) -> None:
        self._contention, self._hindrance = contention, hindrance
        self._cores: list[int] = []
        if may_move and sys.platform == "linux":
            self._cores = sorted(os.sched_getaffinity(0))
        self._fastest_by_visit_ns: deque[int] = deque(maxlen=_REMEMBERED_VISITS)
        self._pulses_ns: list[int] = []
        self._quiet_ns = min(_pulse_ns() for _ in range(_FIRST_PULSES))

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Surrounds the timing loop of one visit, and learns from it what a quiet pulse is."""
        self._pulses_ns = []
        with self._contention.watching():
            yield
        self._fastest_by_visit_ns.append(min(self._pulses_ns))
        ranked = sorted(self._fastest_by_visit_ns)
        self._quiet_ns = ranked[int(_QUIET_QUANTILE * len(ranked))]

    @property
    def pulse_us(self) -> float:
        """The median pulse of the latest visit."""
        return median(self._pulses_ns) / 1000

    def taken(self, run_ms: float) -> str | None:
        """Returns why the hardware was not ours alone since the last call, or None if it was."""
        if self._contention.took_from(run_ms):
            return "other processes keep taking the CPU"
        return self._hindrance()

    def crowded(self) -> bool:
        """Takes the pulse, and returns whether it is slow."""
        self._pulses_ns.append(_pulse_ns())
        return self._is_slow(self._pulses_ns[-1])

    def settle(self) -> None:
        """Waits briefly for a quiet pulse, and meanwhile tries each core that it may use."""
        deadline_s = time.perf_counter() + _SETTLE_S
        first_core = psutil.Process().cpu_num() if len(self._cores) > 1 else None
        moves = 0
        while time.perf_counter() < deadline_s:
            if not any(self._is_slow(_pulse_ns()) for _ in range(_SETTLED_PULSES)):
                return
            if first_core is not None:
                moves += 1
                place = (self._cores.index(first_core) + moves) % len(self._cores)
                self._move_to(self._cores[place])
        if first_core is not None:  # The last core that was tried may be of a slower kind.
            self._move_to(first_core)

    def _is_slow(self, pulse_ns: int) -> bool:
        return pulse_ns > _CROWDED_SLOWDOWN * self._quiet_ns

    def _move_to(self, core: int) -> None:
        """Moves this thread to a core, without pinning it there."""
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, self._cores)
