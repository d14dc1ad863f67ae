"""Puts a simulated device in the place of this machine, for commands that run in-process."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tests.support import simulated


@dataclass
class LocalDevice:
    """How the device behaves. A test may change this between two commands."""

    pace: float = 1.0
    """Every timing is this many times the simulated truth."""
    fails: object = lambda network: False
    is_disturbed: object = lambda visit_number: False
    """A disturbed visit is marked as such, and takes twice as long."""
    conditions: dict = field(default_factory=dict)
    target_changes: dict = field(default_factory=dict)
    visits: int = 0

    @contextmanager
    def installed(self):
        """Makes every command measure this device, and draw the same nets each time."""
        unseeded = np.random.default_rng
        with (
            mock.patch("pfnas_client.embedded.Measurer", lambda _: _Measurer(self)),
            mock.patch("secrets.randbits", return_value=1),
            mock.patch(
                "numpy.random.default_rng", lambda seed=None: unseeded(0 if seed is None else seed)
            ),
        ):
            yield

    def alter(self, outcome):
        """Applies the device's behaviour to the outcome of a simulated visit, and returns it."""
        self.visits += 1
        visit = outcome.visit
        if visit:
            visit.crowded = self.is_disturbed(self.visits)
            factor = self.pace * (2 if visit.crowded else 1)
            visit.samples_ms = [ms * factor for ms in visit.samples_ms]
            visit.conditions = self.conditions
        return outcome


class _Measurer(simulated.Measurer):
    def __init__(self, device):
        super().__init__("local", device.fails, **device.target_changes)
        self._device = device

    def launch(self):
        pass

    def close(self):
        pass

    def measure(self, item):
        return self._device.alter(super().measure(item))
