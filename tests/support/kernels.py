"""A device that fuses as the real runtime does, but whose timings follow a known law."""

from contextlib import closing
from math import prod
from types import SimpleNamespace
from unittest import mock

from device_agents import measurer
from device_agents.settings import Settings
from latency_tables import save_table
from pfnas_client import Client
from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support import simulated


def law_ms(kernels):
    return [0.002 + 1e-6 * prod(kernel["shape"]) for kernel in kernels]


class Measurer(measurer.Measurer):
    def __init__(self, name, runtime="onnxruntime"):
        super().__init__(Settings(name=name, runtime=runtime))
        self.items = []

    def measure(self, item):
        self.items.append(item)
        outcome = super().measure(item.model_copy(update={"by_kernel": True}))
        if visit := outcome.visit:
            times = law_ms(visit.model_dump()["kernels"])
            for kernel, ms in zip(visit.kernels, times, strict=True):
                kernel.ms = ms
            visit.samples_ms, visit.crowded, outcome.cost_s = [sum(times)], False, 0.1
            visit.kernels = visit.kernels if item.by_kernel else None
        return outcome


def lab(folder, runtime, seconds):
    """A server with such a device, and a kernel table built on it."""
    with (
        running(str(folder / "lab.db"), Options()) as url,
        closing(Measurer("box", runtime)) as device,
        simulated.working(url, device),
        Client(url) as client,
    ):
        with mock.patch("secrets.randbits", return_value=1):  # the same nets each time
            table = client.build("ops", seconds=seconds)
        save_table(table, path := folder / "ops.json")
        yield SimpleNamespace(url=url, client=client, table=table, path=path, items=device.items)
