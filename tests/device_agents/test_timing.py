import pytest

from device_agents.timing import Effort, Timings, time_runs
from latency_tables.errors import DeviceUnavailableError


class Core:
    """Runs take 10 ms of their own, and 30 ms on the wall when the script says `taken`."""

    def __init__(self, *script, then="quiet"):
        self._script, self._then, self._state = list(script), then, "quiet"
        self.wall_s = self.own_s = 0.0

    def run(self):
        self._state = self._script.pop(0) if self._script else self._then
        ms = {"quiet": 10.0, "cold": 50.0, "taken": 30.0, "crowded": 13.0}[self._state]
        self.wall_s += ms / 1000
        self.own_s += 0.010
        return ms

    def taken(self, run_ms):
        return "busy" if self._state == "taken" else None

    def crowded(self):
        return self._state == "crowded"

    def settle(self):
        pass

    def time(self, own=False):
        return time_runs(
            self.run, Effort(), self, (lambda: self.own_s) if own else None, lambda: self.wall_s
        )


def test_warm_up_and_disturbed_runs_are_left_out():
    timings = Core("cold", "quiet", "taken", "crowded", "quiet").time()
    assert timings == Timings([10, 10, 10], kept_runs=[1, 5, 6], discarded=3, crowded=False)


def test_a_core_that_stays_crowded_gives_a_visit_that_says_so():
    samples, _, _, crowded = Core(then="crowded").time()
    assert crowded and set(samples) == {13}


def test_a_core_that_is_never_free_gives_no_wall_time():
    with pytest.raises(DeviceUnavailableError, match="busy"):
        Core(then="taken").time()
    samples, _, _, crowded = Core(then="taken").time(own=True)
    assert crowded and samples == pytest.approx([10] * len(samples))
