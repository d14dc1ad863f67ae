"""Chooses how many threads torch uses.

torch's threads wait for one another after every op. When other programs take some of the cores,
each wait can last a whole time slice, and many threads become up to twenty times slower than one.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_FIRST_STEPS = 3
_STALL_FACTOR = 1.5  # A step is stalled once it takes this many times as long as on one thread.
_TOLERATED_LOSS_S = 0.3
_PAUSE_PER_LOSS = 30  # The trials of all threads thus take about a thirtieth of the time.


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Lets torch use this many threads, and then restores its setting."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ThreadGovernor:
    """Gives a long training run all the threads, except while one thread is quicker.

    The first steps run on one thread, which shows how long a step should take at most. If steps on
    all threads then lose time against that, it goes back to one thread for a while.
    """

    def __init__(self, most: int) -> None:
        self.threads = 1
        """How many threads the next step should use."""
        self._most = most
        self._single_steps_s: list[float] = []
        self._usual_s = self._lost_s = self._pause_s = 0.0

    def record(self, seconds: float) -> None:
        """Takes the duration of the step that has just run, and updates `threads`."""
        if self.threads == 1:
            self._single_steps_s.append(seconds)
            self._pause_s -= seconds
            if len(self._single_steps_s) >= _FIRST_STEPS and self._pause_s <= 0:
                self._usual_s = statistics.median(self._single_steps_s)
                self.threads, self._single_steps_s, self._lost_s = self._most, [], 0.0
            return
        self._lost_s = max(0.0, self._lost_s + seconds - _STALL_FACTOR * self._usual_s)
        if self._lost_s > _TOLERATED_LOSS_S:
            self.threads, self._pause_s = 1, _PAUSE_PER_LOSS * self._lost_s
